"""Prints the manual's table of methods, and checks that no row forecasts better than the truth.

    cvxbirl sweep benchmarks/worlds.toml --out result
    cvxbirl sweep benchmarks/worlds_mmp.toml --out result-mmp
    python benchmarks/worlds_table.py result result-mmp

The exit status is 1 if some row beats the truth beyond chance, in a world whose features can
express its reward. All those paired intervals hold together with a probability of 95%.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd

import cvxbirl as cb
from cvxbirl.model.rewards import pair_reward
from cvxbirl.studies.summary import paired_with
from cvxbirl.studies.worlds import WORLDS

SETTING = ["expert", "noise", "world", "trajectories"]
ROWS = [*cb.methods.METHODS, "truth", "frequencies", "random"]
TITLES = {
    "log_likelihood": "held-out log-likelihood",
    "regret": "regret",
    "transfer_regret": "regret after transfer",
}


def is_expressible(name: str) -> bool:
    world = WORLDS[name]()
    features, reward = world.features.matrix.toarray(), pair_reward(world.mdp, world.reward).ravel()
    return np.allclose(features @ np.linalg.lstsq(features, reward)[0], reward)


def differences(results: pd.DataFrame, base: str, comparisons: int) -> pd.DataFrame:
    """Every other row's paired difference from `base`, by setting and method."""
    parts = {
        setting: paired_with(
            rows.pivot_table("log_likelihood", "seed", "method"), base, comparisons
        ).drop(index=base)
        for setting, rows in results.groupby(SETTING)
    }
    return pd.concat(parts, names=SETTING)


def cells(results: pd.DataFrame, score: str) -> pd.Series:
    """Means over the seeds as text, marked where a method is below the frequencies or failed."""
    groups = results.groupby([*SETTING, "method"])
    text = groups[score].mean().map(lambda mean: "-" if np.isnan(mean) else f"{mean:z.2f}")
    if score == "log_likelihood":
        below = differences(results, "frequencies", 1)["difference_high"] < 0
        text[below.index[below].drop("random", level="method", errors="ignore")] += "†"
    text[groups["error"].count() > 0] += "‡"
    return text


def markdown(results: pd.DataFrame) -> Iterator[str]:
    worlds = [world for world in WORLDS if world in set(results["world"])]
    methods = [method for method in ROWS if method in set(results["method"])]
    amounts = " / ".join(map(str, sorted(results["trajectories"].unique())))
    for score, title in TITLES.items():
        for (expert, noise), part in cells(results, score).groupby(SETTING[:2]):
            table = part.groupby(["method", "world"]).agg(" / ".join).unstack()
            yield f"The {title} with {amounts} trajectories; {expert} expert, noise {noise:g}:\n"
            yield f"| Method | {' | '.join(worlds)} |\n|{'---|' * (1 + len(worlds))}"
            for method in methods:
                yield f"| `{method}` | {' | '.join(table.loc[method, worlds])} |"
            yield ""
    yield (
        f"Means over {results['seed'].nunique()} seeds. † is below the frequencies, by a paired "
        "95% interval. ‡ failed on some seeds, which the mean leaves out."
    )


def main(folders: list[str]) -> int:
    results = pd.concat(map(cb.load_sweep, folders), ignore_index=True)
    results = results.drop_duplicates([*SETTING, "method", "seed"])  # each has the reference rows
    print(*markdown(results), sep="\n")
    judged = results[results["world"].isin(list(filter(is_expressible, WORLDS)))]
    rivals = judged[judged["method"] != "truth"].groupby([*SETTING, "method"]).ngroups
    gaps = differences(judged, "truth", rivals)
    ahead = gaps[~(gaps["difference_low"] <= 0)]  # with one seed, nothing is shown
    print(
        f"\nOf {rivals} comparisons, the truth is best or tied in {rivals - len(ahead)}. The "
        f"largest mean lead over it is {gaps['difference'].max():.3f}."
    )
    if len(ahead):
        print(ahead.to_string(), file=sys.stderr)
    return int(len(ahead) > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
