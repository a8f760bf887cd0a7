"""The result of `fit_mixture`, and mixture.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import logsumexp

from cvxbirl.errors import needs_memory
from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.labels import choice
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, frozen
from cvxbirl.results.fit import Fit, finite
from cvxbirl.results.storage import fit_from_record, fit_record, read_record

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
FILE = "mixture.json"


@dataclass(frozen=True, eq=False, repr=False)
class Mixture:
    """Hidden types of expert, the commonest first.

    Attributes:
        fits: a `Fit` for each type. Its standard errors allow for not knowing who is of it.
        shares: (types,), of the trajectories.
        share_errors: (types,), their standard errors.
        membership: (n, types), the chance that each trajectory is of each type.
        trajectories: their names.
        log_likelihood: of the whole mixture.
        bic: free parameters times log(trajectories), less twice that. Lower is better.
        notes: remarks on the whole.
    """

    fits: tuple[Fit, ...]
    shares: Array
    share_errors: Array
    membership: Array
    trajectories: tuple[str, ...]
    log_likelihood: float
    bic: float
    notes: tuple[str, ...]

    def __post_init__(self) -> None:
        for array in (self.shares, self.share_errors, self.membership):
            frozen(array)

    def score(self, data: Demonstrations | Problem, by: str | None = None) -> float | Array:
        """As `Fit.score`, with each trajectory's type unknown."""
        by = None if by is None else choice(by, ("trajectory",), "value of `by`")
        each = np.column_stack([fit.score(data, by="trajectory") for fit in self.fits])
        totals = logsumexp(each, axis=1, b=self.shares)
        demos = data.demos if isinstance(data, Problem) else data
        assert demos is not None
        return totals if by else float(demos.weights @ totals / demos.copies.sum())

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Each type's `Fit.table`, by type and feature."""
        import pandas as pd

        return pd.concat({t: fit.table(level) for t, fit in enumerate(self.fits)}, names=["type"])

    def summary(self) -> dict[str, Any]:
        """Everything but the tables over states and trajectories, ready for JSON."""
        return {
            "shares": self.shares.tolist(),
            "share_errors": [finite(error) for error in self.share_errors],
            "log_likelihood": self.log_likelihood,
            "bic": self.bic,
            "notes": list(self.notes),
            "fits": [fit.summary() for fit in self.fits],
        }

    @needs_memory("saving the mixture", "types or states")
    def save(self, path: PathLike) -> None:
        """Write mixture.json to a folder, or to a .json path. `load_mixture` reads it."""
        record = {
            "format": FORMAT,
            **self.summary(),
            "fits": [fit_record(fit) for fit in self.fits],
        }
        record["membership"] = dict(zip(self.trajectories, self.membership.tolist()))
        path = Path(path) if Path(path).suffix == ".json" else Path(path) / FILE
        write_files({path: json.dumps(record, allow_nan=False) + "\n"})

    def __repr__(self) -> str:
        lines = [
            f"{len(self.fits)} types: log-likelihood {self.log_likelihood:.8g}, BIC {self.bic:.8g}"
        ]
        for t, (fit, share, error) in enumerate(zip(self.fits, self.shares, self.share_errors)):
            lines.append(f"type {t}: share {share:.3f}" + f" ± {error:.3f}" * bool(error > 0))
            lines.append(indent(repr(fit).partition("\n")[2], "  "))
        return "\n".join([*lines, *self.notes])


@needs_memory("loading the mixture", "types or states")
def load_mixture(path: PathLike) -> Mixture:
    """Read a mixture.json, or the folder that holds it."""
    return read_record(path, FILE, FORMAT, _rebuild)


def _rebuild(record: dict[str, Any]) -> Mixture:
    return Mixture(
        fits=tuple(map(fit_from_record, record["fits"])),
        shares=np.array(record["shares"], float),
        share_errors=np.array(record["share_errors"], float),
        membership=np.array(list(record["membership"].values()), float),
        trajectories=tuple(record["membership"]),
        log_likelihood=record["log_likelihood"],
        bic=record["bic"],
        notes=tuple(record["notes"]),
    )
