"""`certify` with no policy, beside Storm's exact mode, on models of the QComp benchmark set.

Run `python benchmarks/beside_storm.py FOLDER [--large]`, where FOLDER holds the set's PRISM and
.props files. `--large` adds two models that take minutes to build. Times are CPU seconds, the least
of a few runs. Ours includes planning, and neither includes building the model. It fails unless each
verdict is `optimal`, with Storm's own fraction.
"""

import pickle
import re
import sys
import time
from fractions import Fraction
from pathlib import Path
from statistics import geometric_mean

import stormpy

import cvxbirl as cb
from cvxbirl.files.storm import read_storm
from cvxbirl.files.storm_input import built, storm_errors

RUNS = 3
COUNTED_STATES = 20_000  # smaller models take milliseconds, and are left out of the mean
ROWS = [  # model, constants, properties
    ("consensus.2", "K=2", "steps_max c2"),
    ("consensus.4", "K=2", "disagree c2 steps_min"),
    ("consensus.4", "K=4", "steps_max"),
    ("csma.2-4", "", "time_min"),
    ("csma.3-2", "", "all_before_max all_before_min some_before time_max time_min"),
    ("wlan.0", "COL=0", "cost_min"),
    ("wlan.2", "COL=0", "time_max time_min cost_max cost_min num_collisions"),
]
LARGE = [("wlan.4", "COL=0", "time_min"), ("csma.3-4", "", "time_min")]


def least_seconds(work, runs, fresh=lambda: None):
    """The least time of `work(fresh())`, and its result."""
    times = []
    for _ in range(runs):
        argument = fresh()
        begin = time.process_time()
        result = work(argument)
        times.append(time.process_time() - begin)
    return min(times), result


def by_storm(model, formula, runs):
    def check(_):
        return stormpy.model_checking(model, formula, only_initial_states=True)

    with storm_errors():
        seconds, result = least_seconds(check, runs)
    return seconds, Fraction(str(result.get_value(0)))


def by_cvxbirl(model, formula, runs):
    problem, negated = read_storm(model, formula)
    stored = pickle.dumps((problem.mdp, problem.reward))  # a copy remembers no earlier plan

    def prove(arguments):
        certificate = cb.certify(*arguments)
        return certificate.verdict, certificate.exact_value

    seconds, (verdict, value) = least_seconds(prove, runs, lambda: pickle.loads(stored))
    assert verdict == "optimal", verdict
    return seconds, -value if negated else value, problem.mdp.n_states


def main(folder, rows):
    ratios = []
    print("| Model | Property | States | cvxbirl, s | Storm, s | Times as fast |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        model, constants, names = row
        listed = (folder / f"{model.split('.')[0]}.props").read_text()
        formulas = dict(re.findall(r'"(\w+)": (.*);', listed))
        for name in names.split():
            runs = 1 if row in LARGE else RUNS
            with storm_errors():
                explicit, question = built(folder / f"{model}.prism", formulas[name], constants)
            theirs, answer = by_storm(explicit, question.formula, runs)
            ours, value, states = by_cvxbirl(explicit, question.formula, runs)
            assert value == answer, (model, name)
            if states >= COUNTED_STATES:
                ratios.append(theirs / ours)
            cells = f"{ours:.3f} | {theirs:.3f} | {theirs / ours:.1f}"
            print(f"| {model} {constants} | `{name}` | {states:,} | {cells} |", flush=True)
    print(f"\nGeometric mean {geometric_mean(ratios):.1f}; least {min(ratios):.1f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), ROWS + LARGE if "--large" in sys.argv else ROWS)
