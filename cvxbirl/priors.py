"""Priors on the weights. A parameter is one number, or one for each feature."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.model.checks import floats, positive
from cvxbirl.model.features import Features
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.density import LogDensity


class Prior(ABC):
    """A density on the weights. Priors multiply with one another and with a likelihood."""

    @abstractmethod
    def density(self, features: Features) -> LogDensity:
        """The log density, without its normalising constant."""

    def __mul__(self, other: Any) -> Any:
        return Product(self, other) if isinstance(other, Prior) else NotImplemented


@dataclass(frozen=True, repr=False)
class Product(Prior):
    left: Prior
    right: Prior

    def density(self, features: Features) -> LogDensity:
        return self.left.density(features) + self.right.density(features)

    def __repr__(self) -> str:
        return f"{self.left} * {self.right}"


__all__ = ["Box", "Constrained", "Flat", "Gaussian", "Laplace", "Prior", "RewardNorm", "Simplex"]


@dataclass(frozen=True)
class Flat(Prior):
    """Uniform over all weights."""

    def density(self, features: Features) -> LogDensity:
        return LogDensity.flat(len(features))


@dataclass(frozen=True)
class Box(Prior):
    """Uniform on low <= w <= high. Either may be infinite."""

    low: Any
    high: Any

    def __post_init__(self) -> None:
        low, high = floats(self.low, "Box: low"), floats(self.high, "Box: high")
        matched = low.shape == high.shape or 1 in (low.size, high.size)
        if not matched or not np.all((low <= high) & (low < np.inf) & (high > -np.inf)):
            raise InputError(f"{self} is empty. Give each weight a low that is at most its high.")

    def density(self, features: Features) -> LogDensity:
        low, high = _each(self.low, features, "Box: low"), _each(self.high, features, "Box: high")
        return LogDensity.flat(len(features), low=low, high=high)


@dataclass(frozen=True)
class Simplex(Prior):
    """Uniform on w >= 0 with Σw = 1. With `signed`, on Σ|w| <= 1: each feature in both signs."""

    signed: bool = False

    def density(self, features: Features) -> LogDensity:
        if self.signed:
            return LogDensity.flat(len(features), unit_ball=True)
        return LogDensity.flat(len(features), low=np.zeros(len(features)), sums_to_one=True)


@dataclass(frozen=True)
class Gaussian(Prior):
    """-Σ (w - mean)² / 2σ²."""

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


@dataclass(frozen=True)
class Laplace(Prior):
    """-Σ |w| / scale, which favours few nonzero weights."""

    scale: Any

    def __post_init__(self) -> None:
        _require_positive(self.scale, "Laplace: scale")

    def density(self, features: Features) -> LogDensity:
        absolute = 1 / _each(self.scale, features, "Laplace: scale")
        return LogDensity.flat(len(features), absolute=absolute)


@dataclass(frozen=True)
class RewardNorm(Prior):
    """-weight·mean(R²) over the available pairs: a Gaussian on the reward, in any features."""

    weight: float = 1

    def __post_init__(self) -> None:
        positive(self.weight, "RewardNorm: weight", or_zero=True)

    def density(self, features: Features) -> LogDensity:
        root = features.matrix * np.sqrt(self.weight / features.mdp.available.sum())
        gram = root.T @ root
        # A shorter matrix with the same Gram matrix keeps the solvers' programs small.
        if gram.nnz == np.count_nonzero(gram.diagonal()):
            root = sp.diags_array(np.sqrt(gram.diagonal()))
        elif len(features) <= 200:
            sizes = features.sizes
            spread, axes = np.linalg.eigh(gram.toarray() / sizes / sizes[:, None])
            root = np.sqrt(spread.clip(0))[:, None] * axes.T * sizes
        root = sp.csr_array(root)
        return LogDensity.flat(len(features), root=root, target=np.zeros(root.shape[0]))


@dataclass(frozen=True, repr=False)
class Constrained(Prior):
    """Uniform on the weights that meet `function(w)`, a list of convex cvxpy constraints."""

    function: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError("Constrained takes a function, such as lambda w: [w[0] >= w[1]].")

    def density(self, features: Features) -> LogDensity:
        return LogDensity.flat(len(features), custom=(self.function,))

    def __repr__(self) -> str:
        return f"Constrained({getattr(self.function, '__name__', 'function')})"


def _require_positive(value: Any, name: str) -> None:
    for number in floats(value, name).flat:
        positive(float(number), name)


def _each(value: Any, features: Features, name: str) -> Array:
    array = floats(value, name)
    if array.shape not in ((), (1,), (len(features),)):
        raise InputError(
            f"{name} has shape {array.shape}. Give one number, or one for each of the "
            f"{len(features)} features."
        )
    return np.broadcast_to(array, len(features)).copy()
