"""A comparison as one self-contained HTML page."""

import base64
import io
import warnings
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from cvxbirl import plots
from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.fitting.result import Fit
from cvxbirl.studies.comparison import Comparison, display
from cvxbirl.studies.plots.fits import MAX_REGION_STATES

MAX_WEIGHTS = 300


def write_report(comparison: Comparison, path: PathLike, title: str = "Comparison") -> None:
    fits, judge = comparison.fits, comparison.judge
    problem, table = judge.problem, comparison.table
    remarks: dict[str, list[str]] = {}
    for label, fit in fits.items():
        for remark in fit.remarks():
            remarks.setdefault(remark, []).append(label)
    names = problem.feature_names[:MAX_WEIGHTS]
    columns = [_weights(fit) for fit in fits.values()]
    pictures = {label: _pictures(fit, judge.training) for label, fit in fits.items()}
    if problem.reward is not None and _is_grid(problem):
        pictures = {
            "The known reward": [
                ("reward on the grid", _image(plots.grid(problem.mdp, problem.reward)))
            ]
        } | pictures
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        title=title,
        problem=problem,
        held_out=judge.held_out,
        table=display(table),
        errors=table["error"].dropna().to_dict(),
        methods=list(fits),
        weights={name: [column.get(name, "") for column in columns] for name in names},
        remarks=remarks,
        pictures=pictures,
    )
    write_files({Path(path): page})


def _weights(fit: Fit) -> dict[str, str]:
    errors = (
        np.full(len(fit.weights), np.nan) if fit.standard_errors is None else fit.standard_errors
    )
    return {
        name: f"{weight:.4g}" + (f" ± {error:.2g}" if np.isfinite(error) else "")
        for name, weight, error in zip(fit.feature_names[:MAX_WEIGHTS], fit.weights, errors)
    }


def _is_grid(problem: Any) -> bool:
    side = round(problem.mdp.n_states**0.5)
    return side * side == problem.mdp.n_states <= 2500 and {"up", "down", "left", "right"} <= set(
        problem.mdp.actions
    )


def _pictures(fit: Fit, problem: Any) -> list[tuple[str, str]]:
    figures = {
        "weights": plots.weights(fit),
        "predicted against observed frequencies": plots.frequencies(fit, problem),
    }
    if _is_grid(problem):
        figures["reward and policy on the grid"] = plots.grid(problem.mdp, fit.reward, fit.policy)
    if len(fit.weights) == len(problem.features) == 2 and problem.mdp.n_states <= MAX_REGION_STATES:
        figures["optimality regions and the optimiser's path"] = plots.regions(problem, fit)
    return [(caption, _image(figure)) for caption, figure in figures.items()]


def _image(figure: Any) -> str:
    stream = io.BytesIO()
    with warnings.catch_warnings(
        action="ignore", category=UserWarning
    ):  # glyphs missing from the font
        figure.savefig(stream, format="png", dpi=110, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()
