"""The result of `fit_mixture`, and its file.

A `Mixture` is a few fits with shares. A trajectory comes whole from one type, so its probability is
Σ_t share_t · P_t(trajectory), and the population's forecast is Σ_t share_t · forecast_t. Where
the first state tells of the type, the shares in both are those given that state.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import logsumexp

from cvxbirl.errors import needs_memory
from cvxbirl.files.atomic import PathLike, write_files
from cvxbirl.files.stored import Record, StoredFormat
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.labels import choice
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, frozen
from cvxbirl.results import storage
from cvxbirl.results.averages import PopulationForecast
from cvxbirl.results.expert import Model
from cvxbirl.results.fit import FIT_FORMAT, Fit, fit_from_record, fit_record
from cvxbirl.results.starts import Start
from cvxbirl.results.storage import finite

if TYPE_CHECKING:
    import pandas as pd

MIXTURE_FORMAT = StoredFormat("mixture", "mixture.json", version=2, remedy=FIT_FORMAT.remedy)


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
        shares_by_start: if the first state tells of the type, the (types,) shares among those who
            start in each state, by its label. A state where none started has `shares`.
    """

    fits: tuple[Fit, ...]
    shares: Array
    share_errors: Array
    membership: Array
    trajectories: tuple[str, ...]
    log_likelihood: float
    bic: float
    notes: tuple[str, ...]
    shares_by_start: Mapping[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for array in (
            self.shares,
            self.share_errors,
            self.membership,
            *self.shares_by_start.values(),
        ):
            frozen(array)

    def forecast(
        self, model: Model | None = None, start: Start | None = None, *, stranded: str | None = None
    ) -> PopulationForecast:
        """What the whole population does, and what that is worth to it.

        Args:
            model: as for `Fit.forecast`.
            start: likewise. Each type takes its share in every start. By default, and unless the
                model has demonstrations of its own, each starts where its own members did.
            stranded: as for `Fit.forecast`.
        """
        types = tuple(fit.forecast(model, start, stranded=stranded) for fit in self.fits)
        has_own_starts = isinstance(model, Problem) and model.demos is not None
        if not self.shares_by_start or (start is None and not has_own_starts):
            return PopulationForecast(types, self.shares, self.notes)
        demand = types[0].demand
        own_shares = self._shares_in(types[0].setting.mdp.states, demand.starts)
        shares = np.average(own_shares, 0, demand.counts)
        types = tuple(
            fit.forecast(model, replace(demand, counts=demand.counts * own / share))
            for fit, own, share in zip(self.fits, own_shares.T, shares)
        )
        return PopulationForecast(types, shares, self.notes)

    def score(self, data: Demonstrations | Problem, by: str | None = None) -> float | Array:
        """As `Fit.score`, with each trajectory's type unknown."""
        by = None if by is None else choice(by, ("trajectory",), "value of `by`")
        each = np.column_stack([fit.score(data, by="trajectory") for fit in self.fits])
        demos = data.demos if isinstance(data, Problem) else data
        assert demos is not None
        if not isinstance(demos, Demonstrations):
            demos = Demonstrations(demos)
        states = data.mdp.states if isinstance(data, Problem) else self.fits[0].states
        totals = logsumexp(each, axis=1, b=self._shares_in(states, demos.state[demos.firsts]))
        return totals if by else float(demos.weights @ totals / demos.copies.sum())

    def _shares_in(self, labels: Sequence[str], starts: Array) -> Array:
        """(n, types): the shares among those who start in each of these states."""
        states, kind = np.unique(starts, return_inverse=True)
        return np.array([self.shares_by_start.get(labels[s], self.shares) for s in states])[kind]

    def table(self, level: float = 0.95) -> "pd.DataFrame":
        """Each type's `Fit.table`, by type and feature."""
        import pandas as pd

        return pd.concat({t: fit.table(level) for t, fit in enumerate(self.fits)}, names=["type"])

    def summary(self) -> dict[str, Any]:
        """Everything but the tables over states and trajectories, ready for JSON."""
        return {
            "shares": self.shares.tolist(),
            "share_errors": [finite(error) for error in self.share_errors],
            "shares_by_start": {label: own.tolist() for label, own in self.shares_by_start.items()},
            "log_likelihood": self.log_likelihood,
            "bic": self.bic,
            "notes": list(self.notes),
            "fits": [fit.summary() for fit in self.fits],
        }

    @needs_memory("saving the mixture", "types or states")
    def save(self, path: PathLike) -> None:
        """Write mixture.json to a folder, or to a .json path. `load_mixture` reads it."""
        record = {"format": MIXTURE_FORMAT.version, **self.summary()}
        record["fits"] = [fit_record(fit) for fit in self.fits]
        record["membership"] = dict(zip(self.trajectories, self.membership.tolist()))
        problem = self.fits[0].expert.problem
        if problem is not None:  # the types share it
            record["model"] = storage.model_record(problem)
        path = Path(path)
        if path.suffix != ".json":
            path /= MIXTURE_FORMAT.head
        write_files({path: json.dumps(record, allow_nan=False) + "\n"})

    def __repr__(self) -> str:
        lines = [
            f"{len(self.fits)} types: log-likelihood {self.log_likelihood:.8g}, BIC {self.bic:.8g}"
        ]
        for t, (fit, share, error) in enumerate(zip(self.fits, self.shares, self.share_errors)):
            margin = f" ± {error:.3f}" if error > 0 else ""
            lines.append(f"type {t}: share {share:.3f}{margin}")
            lines.append(indent(repr(fit).partition("\n")[2], "  "))
        return "\n".join([*lines, *self.notes])


@needs_memory("loading the mixture", "types or states")
def load_mixture(path: PathLike) -> Mixture:
    """Read a mixture.json, or the folder that holds it."""
    return MIXTURE_FORMAT.read_json(path, _rebuild)


def _rebuild(record: Record) -> Mixture:
    fits = record["fits"]
    model = storage.model_from_record(record["model"], fits[0]) if "model" in record else None
    return Mixture(
        fits=tuple(fit_from_record(fit, model) for fit in fits),
        shares=np.array(record["shares"], float),
        share_errors=np.array(record["share_errors"], float),
        membership=np.array(list(record["membership"].values()), float),
        trajectories=tuple(record["membership"]),
        log_likelihood=record["log_likelihood"],
        bic=record["bic"],
        notes=tuple(record["notes"]),
        shares_by_start={
            label: np.array(own, float) for label, own in record.get("shares_by_start", {}).items()
        },
    )
