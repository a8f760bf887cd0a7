"""A comparison as one self-contained HTML page.

Rewards and weights are shown on one scale, so that different methods' can be read side by side.
Two things differ between methods without a difference in behaviour: the size of the reward, and
whatever no behaviour can reveal, such as a constant added where nothing ends.
"""

import base64
import io
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
import pandas as pd

from cvxbirl.errors import CvxbirlError, InputError
from cvxbirl.files.atomic import PathLike, check_target, write_files
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.numerics import rounding
from cvxbirl.numerics.arrays import Array
from cvxbirl.numerics.thread_warnings import thread_warnings
from cvxbirl.results.fit import Fit
from cvxbirl.studies.columns import FIT_TABLE, FORECAST_TABLE, display
from cvxbirl.studies.comparison import Comparison, ComparisonTable
from cvxbirl.studies.conclusion import conclusion
from cvxbirl.studies.metrics import SolvedReward
from cvxbirl.studies.plots import comparisons, fits
from cvxbirl.studies.plots.canvas import Figure

MAX_WEIGHTS = 300  # rows of the table of weights
DOTS_PER_INCH = 130
ZERO_WEIGHT = 5e-4  # normalised, and at its feature's largest value: shown as 0


def report(table: pd.DataFrame, path: PathLike, title: str = "Comparison") -> None:
    """Write a comparison as one HTML page: its conclusion, scores, rewards and weights.

    It needs the `plot` extra. Nothing is fitted again.

    Args:
        table: what `compare` returned, whole.
        path: the file to write.
        title: the page's heading.
    """
    if not isinstance(table, ComparisonTable):
        raise InputError(
            "report takes the table just as compare returns it, since that also holds the fits. "
            "A copy, a selection or a sweep's results do not. For those, see table."
        )
    check_target(Path(path))
    write_report(table._comparison, path, title)


def write_report(comparison: Comparison, path: PathLike, title: str = "Comparison") -> None:
    """Write the page, with its pictures inside it."""
    table = comparison.table
    training = comparison.training
    mdp = comparison.problem.mdp
    rewards = {label: normalised_reward(mdp, raw) for label, raw in comparison.rewards.items()}
    blank = [label for label in comparison.policies if not np.any(rewards.get(label, 0))]
    rewards |= dict.fromkeys(blank, np.zeros(mdp.shape))
    panels, key = _reward_pictures(mdp, rewards, comparison.policies)
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        title=title,
        comparison=comparison,
        problem=comparison.problem,
        conclusion=conclusion(comparison),
        differences=None if comparison.best is None else _image(comparisons.differences(table)),
        forecasts=display(table, FORECAST_TABLE),
        fits=display(table, FIT_TABLE),
        errors=table["error"].dropna().to_dict(),
        is_grid=comparisons.is_grid(training.mdp),
        panels=panels,
        key=key,
        blank=blank,
        weights=_weight_table(comparison),
        remarks=_remarks(comparison.fits),
        methods=list(comparison.fits),
        pictures={label: _pictures(fit, training) for label, fit in comparison.fits.items()},
    )
    write_files({Path(path): page})


def _reward_pictures(
    mdp: MDP, rewards: dict[str, Array], own_policies: dict[str, Array]
) -> tuple[dict[str, str], str | None]:
    """A picture of each normalised reward, and one of their shared key, as data URLs.

    Args:
        own_policies: of the methods that act by one. The others act by their reward's best.
    """
    if not rewards:
        return {}, None
    policies = dict(own_policies)
    for label, reward in rewards.items():
        if comparisons.is_grid(mdp) and reward.any() and label not in policies:
            with suppress(CvxbirlError):  # a reward with no finite values has no arrows
                policies[label] = SolvedReward(mdp, reward).policy
    panels, key = comparisons.reward_panels(mdp, rewards, policies)
    return {label: _image(panel) for label, panel in panels.items()}, _image(key) if key else None


def _weight_table(comparison: Comparison) -> list[list[str]]:
    """The header, and a row for each feature. A fit to other features has no column."""
    problem = comparison.problem
    names = problem.feature_names[:MAX_WEIGHTS]
    columns = [["feature", *names]]
    for label, fit in comparison.fits.items():
        if _fits_features(fit, problem):
            weights, errors = normalised_weights(problem, fit)
            weights = np.where(np.abs(weights) * problem.features.sizes < ZERO_WEIGHT, 0, weights)
            columns.append([label, *map(_weight, weights[: len(names)], errors)])
    return [list(row) for row in zip(*columns)] if len(columns) > 1 else []


def _weight(weight: float, error: float) -> str:
    return f"{weight:.3g}" + (f" ± {error:.2g}" if np.isfinite(error) else "")


def _fits_features(fit: Fit, problem: Problem) -> bool:
    """Whether the fit's weights are those of the problem's own features."""
    return fit.feature_names == problem.feature_names and np.allclose(
        problem.features.reward(fit.weights), fit.reward
    )


def _remarks(results: dict[str, Fit]) -> dict[str, list[str]]:
    """Each remark, with the methods that make it."""
    remarks: dict[str, list[str]] = {}
    for label, fit in results.items():
        for remark in fit.remarks():
            remarks.setdefault(remark, []).append(label)
    return remarks


def _pictures(fit: Fit, problem: Problem) -> dict[str, str]:
    """One fit's pictures as data URLs, by caption."""
    figures = {"weights, on the method's own scale": fits.weights(fit)}
    if _fits_features(fit, problem):
        figures["predicted against observed frequencies"] = fits.frequencies(fit, problem)
        if len(fit.weights) == 2 and problem.mdp.n_states <= fits.MAX_REGION_STATES:
            figures["optimality regions and the optimiser's path"] = fits.regions(problem, fit)
    return {caption: _image(figure) for caption, figure in figures.items()}


def _image(figure: Figure) -> str:
    """The figure as a PNG data URL."""
    stream = io.BytesIO()
    # A label may hold glyphs that the font lacks.
    with thread_warnings("ignore", UserWarning):
        figure.savefig(stream, format="png", dpi=DOTS_PER_INCH, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


def normalised_reward(mdp: MDP, reward: Array) -> Array:
    """An (S, A) reward with a root mean square of 1, and a mean of 0 if nothing ends."""
    shown = reward if mdp.ends.any() else (reward - reward[mdp.available].mean()) * mdp.available
    size = _size(mdp, shown)
    return shown / size if size > rounding.OF_AN_OPTIMUM * _size(mdp, reward) else 0 * shown


def normalised_weights(problem: Problem, fit: Fit) -> tuple[Array, Array]:
    """The weights and their standard errors, in units of the reward's size.

    Of all weights that give the fit's behaviour, these have the smallest reward, or among
    features that repeat each other the smallest weights. NaN stands for no standard error.
    """
    features = problem.features
    directions = fit.unidentified.T
    weights = fit.weights
    if directions.size:
        ridge = rounding.OF_AN_OPTIMUM * features.sizes
        moved = np.vstack([features.matrix @ directions, ridge[:, None] * directions])
        current = np.append(features.matrix @ weights, ridge * weights)
        weights = weights - directions @ np.linalg.lstsq(moved, current)[0]
    reward = features.reward(weights)
    unit = normalised_reward(problem.mdp, reward)
    errors = np.full(len(weights), np.nan)
    if not unit.any() or _size(problem.mdp, reward) <= rounding.OF_AN_OPTIMUM * _size(
        problem.mdp, fit.reward
    ):
        return np.zeros(len(weights)), errors
    if fit.standard_errors is not None:
        errors = np.where(directions.any(axis=1), np.nan, fit.standard_errors)
    size = np.vdot(unit, reward) / np.vdot(unit, unit)
    return weights / size, errors / size


def _size(mdp: MDP, reward: Array) -> float:
    """The root mean square of a reward over the available pairs."""
    return float(np.sqrt(np.mean(reward[mdp.available] ** 2)))
