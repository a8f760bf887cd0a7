"""Tests each reason that the manual gives for a method's trailing the frequencies.

    python benchmarks/worlds_reasons.py result

It reads the sweep of worlds.toml or worlds_mmp.toml, and takes every method that trails with the
most data. A reason is tested by taking it away: the method is fitted again with that changed, and
scored on the same decisions as before. If the reason is the whole cause, the gap closes.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from worlds_table import differences

import cvxbirl as cb
from cvxbirl.model.rewards import pair_reward
from cvxbirl.studies.lineup import Reference
from cvxbirl.studies.study import Run, World, run_one
from cvxbirl.studies.study_file import read_study
from cvxbirl.studies.summary import paired_with

STUDY = read_study(Path(__file__).with_name("worlds.toml"))
LONG = 300  # steps; at a discount of 0.95, what follows them counts for 2e-7
BY_RETURNS = ("mwal", "apprenticeship", "mmp", "ng-russell-paper", "mmp-paper")


def true_feature(run, world, training):
    """The true reward is one more feature, so that some weights express it."""
    given = training.features.matrix.toarray()
    features = np.column_stack([given, pair_reward(world.mdp, world.reward).ravel()])
    return cb.Problem(world.mdp, training.demos, features.reshape(*world.mdp.shape, -1))


def no_mistakes(run, world, training):
    """As many trajectories, by an expert who never errs."""
    return cb.worlds.demonstrate(world, run.trajectories, run.expert.horizon, rng=run.seed)


def both(run, world, training):
    return true_feature(run, world, no_mistakes(run, world, training))


def no_mistakes_or_cut(run, world, training):
    return cb.worlds.demonstrate(world, run.trajectories, LONG, rng=run.seed)


def exact_policy(run, world, training):
    """The optimal policy itself, so that no luck or cut enters the expert's feature totals."""
    return world.replace(policy=cb.plan(world.mdp, world.reward).policy)


def changes(world, method):
    """The changes to try. In objectworld the features come first."""
    if world == "objectworld":
        return [true_feature, both]
    if method in BY_RETURNS and world != "road-network":
        return [no_mistakes, no_mistakes_or_cut, exact_policy]
    return [no_mistakes]


def gap(results, expert, world, method, change):
    """The paired difference from the frequencies, with the method fitted after a change."""
    source = STUDY.sources[world]
    scores = results.query("method == 'frequencies'").set_index("seed")[["log_likelihood"]]
    for seed in scores.index:
        run = Run(world, method, int(results["trajectories"].max()), seed, expert)

        def changed(training, run=run):
            return cb.fit(change(run, source.problem_for(run.seed), training), method, errors=None)

        scores.loc[seed, "changed"] = run_one(run, source, changed)[1].get("log_likelihood", np.nan)
    return paired_with(scores, "log_likelihood", 1).reindex(["changed"]).iloc[0]


def shown(row):
    return f"{row['difference']:+z.3f}" + ("†" if row["difference_high"] < 0 else "")


def particular_reasons():
    """Those that change the method or the world: the signs of mwal, and the luck of maxent."""
    cases = {
        "mwal, signed, random": (World("random", {}), cb.methods.mwal(signed=True)),
        "maxent, gridworld, no slip": (World("gridworld", {"slip": 0}), "maxent"),
    }
    for label, (source, method) in cases.items():
        runs = [Run(label, "", max(STUDY.amounts), seed, STUDY.experts[0]) for seed in STUDY.seeds]
        scores = {
            name: [run_one(run, source, row)[1]["log_likelihood"] for run in runs]
            for name, row in {label: method, "frequencies": Reference.FREQUENCIES}.items()
        }
        print(label, shown(paired_with(pd.DataFrame(scores), "frequencies", 1).loc[label]))


def main(folder):
    results = cb.load_sweep(folder).query("trajectories == trajectories.max()")
    gaps = differences(results, "frequencies", 1).drop(["random", "truth"], level="method")
    experts = {expert.expert: expert for expert in STUDY.experts}
    rows = {}
    for (kind, _, world, _, method), row in gaps[gaps["difference_high"] < 0].iterrows():
        own = results[(results["expert"] == kind) & (results["world"] == world)]
        rows[kind, world, method] = {"as run": shown(row)} | {
            change.__name__: shown(gap(own, experts[kind], world, method, change))
            for change in changes(world, method)
        }
    print(pd.DataFrame.from_dict(rows, "index").to_string(na_rep=""))
    particular_reasons()


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
