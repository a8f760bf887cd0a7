"""Rerun the benchmarks and print Markdown tables: python benchmarks/run.py [SECTION ...]

The section "scale" also redraws docs/scaling.png.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import peers
import work

SIZES = (10_000, 100_000, 1_000_000)
CONVEX = ("ng-russell", "max-margin")
SECTIONS = {
    "planning": (
        peers.planning,
        [("grid", 316, 0.95), ("grid", 100, 0.999), ("random", 100_000, 0.99)],
    ),
    "econirl": (peers.estimation, [(32,)]),
    "scale": (
        work.fitting,
        [(method, states) for method in ("causal-maxent", "boltzmann") for states in (1024, *SIZES)]
        + [
            (method, states)
            for method in (*CONVEX, "policy-matching", "maxent")
            for states in (1024, *SIZES[:2])
        ],
    ),
    "planes": (
        work.fitting,
        [
            (method, SIZES[1], "grid", 0.95, expert)
            for method in ("ng-russell-paper", "mmp-paper", "mwal")
            for expert in ("soft", "optimal")
        ],
    ),
    "shapes": (
        work.fitting,
        [
            (method, SIZES[1], *model)
            for method in ("causal-maxent", "boltzmann", "mwal")
            for model in (("random", 0.95), ("grid", 0.999))
        ]
        + [(method, SIZES[0], "grid", 0.95, "optimal") for method in CONVEX]
        + [(f"{method}, per state", SIZES[0]) for method in ("causal-maxent", "boltzmann")],
    ),
    "proofs": (
        work.proving,
        [(states, policy) for policy in ("planned", "always up") for states in SIZES],
    ),
    "reward-set": (work.reward_set, [(100_000,)]),
    "routes": (work.routes, [(7000, 450, 2000)]),
    "cache": (
        work.cache,
        [(size, method) for size in (8, 24) for method in ("boltzmann", "policy-matching")],
    ),
    "loading": (work.loading, [(1_000_000,), (10_000_000,)]),
}


def run_section(name):
    function, cases = SECTIONS[name]
    rows = {}
    for case in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows[case] = pool.submit(function, *case).result()
        print(case, rows[case], file=sys.stderr)
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n| {name} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for case, row in rows.items():
        cells = [", ".join(map(_text, case)), *(_text(row.get(column, "")) for column in columns)]
        print(f"| {' | '.join(cells)} |", flush=True)
    return rows


def draw(rows):
    from matplotlib.figure import Figure

    ax = Figure((6.4, 4), layout="constrained").subplots()
    for method in dict.fromkeys(method for method, _ in rows):
        points = [
            (states, row["seconds"]) for (name, states), row in rows.items() if name == method
        ]
        ax.loglog(*zip(*points), "o-", label=method)
    ax.set(xlabel="states", ylabel="seconds for one fit")
    ax.grid(alpha=0.3)
    ax.legend()
    ax.figure.savefig(Path(__file__).parent.parent / "docs" / "scaling.png", dpi=110)


def _text(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(SECTIONS):
        raise SystemExit(f"Unknown section {unknown.pop()}. Choose from {', '.join(SECTIONS)}.")
    for section in sys.argv[1:] or SECTIONS:
        measured = run_section(section)
        if section == "scale":
            draw(measured)
