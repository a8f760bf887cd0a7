"""Rerun the benchmarks, and print a Markdown table for each section.

A cell is the median and the range over five draws of the problem. Rows that take minutes have one
draw, as the last column says. The section "scale" also redraws docs/scaling.png.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import peers
import work
from convex_shapes import many_features
from maxent_shapes import many_trajectories
from route_shapes import REGION, TOWN
from rows import DRAWS, Row, cells, measure, table

MILLION = 1_000_000
NEWTON = ("causal-maxent", "boltzmann")
CONVEX = ("ng-russell", "max-margin")
# The fit changes its ways between 196 and 225 weights, and the planner between 1,444 and 1,521.
PER_STATE_SIZES = (196, 225, 400, 1444, 1521, 4096, 10_000)


def on_grid(method, states):
    slow = states == MILLION or (method in CONVEX and states > 10_000)
    label = f"`{method}`, {states:,} states"
    return Row(work.fitting, (method, states), label, 1 if slow else DRAWS)


def with_expert(method, states, expert):
    label = f"`{method}`, {states:,} states, {expert} expert"
    return Row(work.fitting, (method, states, "grid", 0.95, expert), label)


def proof(states, policy):
    label, draws = f"{states:,} states, {policy}", 1 if states == MILLION else DRAWS
    return Row(work.proving, (states, policy), label, draws, alone=True)


SECTIONS = {
    "grid": [on_grid(method, 10_000) for method in (*NEWTON, *CONVEX, "maxent", "policy-matching")],
    "per-state": [
        Row(work.per_state, (method, states), f"`{method}`, {states:,} states")
        for method in NEWTON
        for states in PER_STATE_SIZES
    ],
    "restart": [
        Row(work.restarting, (method, 4096), f"`{method}`, 4,096 states") for method in CONVEX
    ],
    "wide": [Row(work.wide, (method, 700), f"`{method}`") for method in (*CONVEX, "maxent")],
    "routes": [Row(work.routes, (*TOWN.values(), True), "7,000 links, 450 goals")],
    "memory": [
        Row(work.memory, (method, *problem), f"`{method}`, {label}", alone=True)
        for method, problem, label in (
            ("ng-russell", (many_features, 20_000), "20,000 features on 20 states"),
            ("causal-maxent", (many_features, 20_000), "20,000 features on 20 states"),
            ("maxent", (many_trajectories, 300_000), "300,000 trajectories of 2 steps"),
        )
    ],
    "auto": [
        Row(work.auto, (method, states), f"`{method}`, {states:,} states")
        for method, states in (("causal-maxent", 1024), *((name, 10_000) for name in NEWTON))
    ],
    "types": [Row(work.two_types, (300, 120), "300 buses of 120 months")],
    "planning": [
        Row(peers.planning, ("grid", 316, 0.95), "316x316 grid, discount 0.95"),
        Row(peers.planning, ("grid", 100, 0.999), "100x100 grid, 0.999"),
        Row(peers.planning, ("random", 100_000, 0.99), "random, 100,000 states, 0.99"),
    ],
    "econirl": [Row(peers.estimation, (32,), "`causal-maxent`, 1,024 states")],
    "million": [on_grid("causal-maxent", MILLION)],
    "compare": [Row(work.comparing, (*TOWN.values(),), "7,000 links, 450 goals", 1)],
    "region": [Row(work.routes, (*REGION.values(),), "100,000 links, 2,000 goals", 1)],
    "optimal": [with_expert(method, 10_000, "optimal") for method in CONVEX],
    "reward-set": [Row(work.reward_set, (100_000,), "random, 100,000 states")],
    "cache": [
        Row(work.cache_use, (method, size), f"`{method}`, {size}x{size}")
        for size in (8, 24)
        for method in ("boltzmann", "policy-matching")
    ],
    "loading": [
        Row(work.loading, (rows,), f"{rows:,} rows", draws, alone=True)
        for rows, draws in ((MILLION, DRAWS), (10 * MILLION, 1))
    ],
    "proofs": [
        proof(states, policy)
        for states in (10_000, 100_000, MILLION)
        for policy in ("planned", "always up")
    ],
    "scale": [
        on_grid(method, states)
        for states in (1024, 10_000, 100_000, MILLION)
        for method in (*NEWTON, "policy-matching", "maxent", *CONVEX)
        if states < MILLION or method in NEWTON
    ],
    "shapes": [
        Row(work.fitting, (method, 100_000, shape, discount), f"`{method}`, {shape}, {discount}")
        for method in (*NEWTON, "mwal")
        for shape, discount in (("random", 0.95), ("grid", 0.999))
    ],
    "planes": [
        with_expert(method, 100_000, expert)
        for method in ("ng-russell-paper", "mmp-paper", "mwal")
        for expert in ("soft", "optimal")
    ],
}


def run_section(name, rows, limit):
    """Each row goes to standard error as it ends. An interrupted table is still printed."""
    lines = {}
    try:
        for row in rows:
            begin = time.monotonic()
            lines[row.label] = line = cells(row, *measure(row, limit))
            print(f"{name}: {row.label} ({time.monotonic() - begin:.0f} s) {line}", file=sys.stderr)
    finally:
        print(f"\n{table(name, lines)}", flush=True)


def draw_scaling(rows, limit):
    from matplotlib.figure import Figure

    curves = {}
    for row in rows:
        method, states = row.arguments
        if draws := measure(row, limit)[0]:
            curves.setdefault(method, {})[states] = median(draw["seconds"] for draw in draws)
    ax = Figure((6.4, 4), layout="constrained").subplots()
    for method, seconds in curves.items():
        ax.loglog(list(seconds), list(seconds.values()), "o-", label=method)
    ax.set(xlabel="states", ylabel="seconds for one fit")
    ax.grid(alpha=0.3)
    ax.legend()
    ax.figure.savefig(Path(__file__).parent.parent / "docs" / "scaling.png", dpi=110)


def main():
    # Here, or their libraries would add to every row's memory.
    import beyond_fit
    import posterior
    import route_work

    sections = SECTIONS | beyond_fit.SECTIONS | route_work.SECTIONS | {"posterior": posterior.ROWS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--draws", type=int, metavar="N", help="of every row's problem")
    parser.add_argument("--limit", type=float, default=900, help="seconds for all a row's draws")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"Unknown section {unknown.pop()}. Choose from {', '.join(sections)}.")
    if options.draws is not None and options.draws < 1:
        parser.error("--draws must be at least 1.")
    for name in options.sections or sections:
        rows = [replace(row, draws=options.draws or row.draws) for row in sections[name]]
        run_section(name, rows, options.limit)
        if name == "scale":
            draw_scaling(rows, options.limit)


if __name__ == "__main__":
    main()
