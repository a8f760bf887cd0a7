"""Priors on the weights. A parameter is one number, or one for each feature."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import lsqr

from cvxbirl import switches
from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats, positive
from cvxbirl.model.features import Features
from cvxbirl.model.labels import suggestion
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import EPSILON, Array, Sparse
from cvxbirl.numerics.symmetric import row_blocks, triangular_root
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.support import Support

__all__ = [
    "Auto",
    "Ball",
    "Box",
    "Constrained",
    "Fixed",
    "Flat",
    "Gaussian",
    "Laplace",
    "Prior",
    "RewardNorm",
    "Simplex",
]

MAX_SHOWN = 6  # entries of a vector parameter in a prior's name
# Features span a constant if least squares comes this near one, in so many iterations.
SPANNED = 1e-12
SPAN_ITERATIONS = 100


class Prior(ABC):
    """A density on the weights. Priors multiply with one another and with a likelihood."""

    is_constraint: ClassVar[bool] = False  # it only says which weights are allowed

    @abstractmethod
    def density(self, features: Features) -> LogDensity:
        """The log density, without its normalising constant."""

    def density_in(self, problem: Problem) -> LogDensity:
        """The same in a fit, where a prior may also know what the expert was seen to do."""
        return self.density(problem.features)

    def __mul__(self, other: Any) -> Any:
        return Product(self, other) if isinstance(other, Prior) else NotImplemented

    @property
    def factors(self) -> tuple["Prior", ...]:
        """The priors of which this one is the product."""
        return (self,)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={_brief(value)}" for name, value in vars(self).items())
        return f"{type(self).__name__}({shown})"


@dataclass(frozen=True, repr=False)
class Product(Prior):
    """Two priors at once: their log densities add, and their supports intersect."""

    left: Prior
    right: Prior

    def density(self, features: Features) -> LogDensity:
        return self.left.density(features) + self.right.density(features)

    def density_in(self, problem: Problem) -> LogDensity:
        return self.left.density_in(problem) + self.right.density_in(problem)

    @property
    def factors(self) -> tuple[Prior, ...]:
        return self.left.factors + self.right.factors

    def __repr__(self) -> str:
        return f"{self.left} * {self.right}"


@dataclass(frozen=True)
class Flat(Prior):
    """Uniform over all weights."""

    def density(self, features: Features) -> LogDensity:
        return LogDensity.flat(len(features))


@dataclass(frozen=True)
class Auto(Prior):
    """Flat if the data determine the weights, and otherwise a `RewardNorm` tuned to the data.

    So plentiful data give the maximum-likelihood estimate, and thin data no enormous weights.
    `fit` makes the choice, and reports it as `Fit.prior`. With a likelihood that is not a
    probability and cannot borrow one, it is flat.
    """

    def density(self, features: Features) -> LogDensity:
        return LogDensity.flat(len(features))


@dataclass(frozen=True, repr=False)
class Fixed(Prior):
    """Holds the named weights at given values, as in `Fixed({"u_turn": -20})`."""

    weights: Mapping[str, float]
    is_constraint = True

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Mapping):
            raise InputError('Fixed takes values by feature name, such as {"u_turn": -20}.')
        for name, value in self.weights.items():
            if not isinstance(value, Real) or not math.isfinite(value):
                raise InputError(f'Fixed: "{name}" must be a finite number, not {value!r}.')
        vars(self)["weights"] = {str(name): float(value) for name, value in self.weights.items()}

    def density(self, features: Features) -> LogDensity:
        low = np.full(len(features), -np.inf)
        high = np.full(len(features), np.inf)
        column = {name: k for k, name in enumerate(features.names)}
        for name, value in self.weights.items():
            if name not in column:
                raise InputError(f'Fixed: there is no feature "{name}". {suggestion(name, column)}')
            low[column[name]] = high[column[name]] = value
        return _uniform(features, low=low, high=high)

    def __repr__(self) -> str:
        return f"Fixed({self.weights})"


@dataclass(frozen=True, repr=False)
class Box(Prior):
    """Uniform on low <= w <= high. Either may be infinite."""

    low: Any
    high: Any
    is_constraint = True

    def __post_init__(self) -> None:
        low = floats(self.low, "Box: low")
        high = floats(self.high, "Box: high")
        matched = low.shape == high.shape or 1 in (low.size, high.size)
        if not matched or not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
            raise InputError(f"{self} is empty. Give each weight a low that is at most its high.")

    def density(self, features: Features) -> LogDensity:
        low = _each(self.low, features, "Box: low")
        high = _each(self.high, features, "Box: high")
        return _uniform(features, low=low, high=high)


@dataclass(frozen=True)
class Simplex(Prior):
    """Uniform on w >= 0 with Σw = 1. With `signed`, on Σ|w| <= 1: each feature in both signs."""

    signed: bool = False
    is_constraint = True

    def density(self, features: Features) -> LogDensity:
        if self.signed:
            return _uniform(features, unit_ball=True)
        return _uniform(features, low=np.zeros(len(features)), sums_to_one=True)


@dataclass(frozen=True)
class Ball(Prior):
    """Uniform on the weights of Euclidean length at most 1."""

    is_constraint = True

    def density(self, features: Features) -> LogDensity:
        ones = np.ones(len(features))  # the box adds nothing, but tells a solver the scale
        return _uniform(features, low=-ones, high=ones, custom=(_within_unit_length,))


def _within_unit_length(weights: Any) -> Any:
    return cp.norm2(weights) <= 1


@dataclass(frozen=True, repr=False)
class Gaussian(Prior):
    """Independent normal weights. The log density is -Σ (w - mean)² / 2σ²."""

    sigma: Any
    mean: Any = 0

    def __post_init__(self) -> None:
        _require_positive(self.sigma, "Gaussian: sigma")
        if not np.isfinite(floats(self.mean, "Gaussian: mean")).all():
            raise InputError(f"Gaussian: mean must be finite, not {self.mean}.")

    def density(self, features: Features) -> LogDensity:
        root = np.sqrt(0.5) / _each(self.sigma, features, "Gaussian: sigma")
        target = root * _each(self.mean, features, "Gaussian: mean")
        return LogDensity.flat(len(features), root=sp.diags_array(root).tocsr(), target=target)


@dataclass(frozen=True, repr=False)
class Laplace(Prior):
    """Favours few nonzero weights. The log density is -Σ |w| / scale."""

    scale: Any

    def __post_init__(self) -> None:
        _require_positive(self.scale, "Laplace: scale")

    def density(self, features: Features) -> LogDensity:
        absolute = 1 / _each(self.scale, features, "Laplace: scale")
        return LogDensity.flat(len(features), absolute=absolute)


@dataclass(frozen=True, repr=False)
class RewardNorm(Prior):
    """A Gaussian on the reward itself, so that the features' units do not matter.

    Args:
        weight: its strength. The log density is -weight·mean(R²), over the available pairs.
        centred: in a model where nothing ends, use the reward's variance, so that a constant
            added to a feature changes nothing. If the features can express a constant, the plain
            norm does the same, and picks the reward of mean zero.
        trimmed: count a huge value on an action that the expert never takes, such as a closed
            link priced at 9999, as its feature's median.
    """

    weight: float = 1
    centred: bool = False
    trimmed: bool = False

    def __post_init__(self) -> None:
        positive(self.weight, "RewardNorm: weight", or_zero=True)

    def density(self, features: Features) -> LogDensity:
        rows = features.matrix[np.flatnonzero(features.mdp.available)]
        centred = self.centred and not features.mdp.ends.any()
        centred = centred and not _spans_a_constant(rows, features.sizes)
        root = _short_root(rows, centred) * np.sqrt(self.weight / rows.shape[0])
        return LogDensity.flat(len(features), root=root, target=np.zeros(root.shape[0]))

    def density_in(self, problem: Problem) -> LogDensity:
        return self.density(problem.trimmed_features if self.trimmed else problem.features)

    def __repr__(self) -> str:
        flags = "".join(f", {flag}=True" for flag in ("centred", "trimmed") if vars(self)[flag])
        return f"RewardNorm(weight={self.weight:.10g}{flags})"


def default_norm(weight: float = 1) -> RewardNorm:
    """The norm that the named methods use: neither an offset nor an outlier moves it."""
    return RewardNorm(weight, centred=True, trimmed=True)


@dataclass(frozen=True, repr=False)
class Constrained(Prior):
    """Uniform on the weights that meet `function(w)`, a list of convex cvxpy constraints."""

    function: Callable[[Any], Any]
    is_constraint = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError("Constrained takes a function, such as lambda w: [w[0] >= w[1]].")

    def density(self, features: Features) -> LogDensity:
        return _uniform(features, custom=(self.function,))

    def __repr__(self) -> str:
        return f"Constrained({getattr(self.function, '__name__', 'function')})"


def _uniform(features: Features, **constraints: Any) -> LogDensity:
    return LogDensity.uniform(Support.of(len(features), **constraints))


def _require_positive(value: Any, name: str) -> None:
    for number in floats(value, name).flat:
        positive(float(number), name)


def _each(value: Any, features: Features, name: str) -> Array:
    """A parameter as one number for each feature, (K,)."""
    array = floats(value, name)
    if array.shape not in ((), (1,), (len(features),)):
        raise InputError(
            f"{name} has shape {array.shape}. Give one number, or one for each of the "
            f"{len(features)} features."
        )
    return np.broadcast_to(array, len(features)).copy()


def _brief(value: Any) -> str:
    """A parameter on one short line."""
    if np.ndim(value) == 0:
        return str(value)
    numbers = [f"{number:.10g}" for number in np.ravel(value)[:MAX_SHOWN]]
    if np.size(value) > MAX_SHOWN:
        numbers.append(f"... {np.size(value)} in all")
    return f"[{', '.join(numbers)}]"


def _spans_a_constant(rows: Sparse, sizes: Array) -> bool:
    """Whether some weights give every one of these rows a reward of 1."""
    scaled = rows @ sp.diags_array(1 / sizes)
    ones = np.ones(rows.shape[0])
    weights = lsqr(scaled, ones, atol=EPSILON, btol=EPSILON, iter_lim=SPAN_ITERATIONS)[0]
    return bool(np.abs(scaled @ weights - 1).max() < SPANNED)


def _short_root(rows: Sparse, centred: bool) -> Sparse:
    """A matrix with the Gram matrix of these rows, centred or not, and few entries."""
    height, width = rows.shape
    if not centred and np.diff(rows.indptr).max() <= 1:
        return sp.diags_array(np.sqrt(np.bincount(rows.indices, rows.data**2, width))).tocsr()
    mean = rows.mean(axis=0) if centred else np.zeros(width)
    if width <= switches.DENSE_WEIGHTS:
        blocks = (rows[block].toarray() - mean for block in row_blocks(height, width))
        return sp.csr_array(triangular_root(blocks, width))
    # Centring would fill in a sparse feature, whose mean is small beside its spread anyway.
    mean[np.bincount(rows.indices, minlength=width) < height / 2] = 0
    return rows - sp.csr_array(np.ones((height, 1))) @ sp.csr_array(mean[None])
