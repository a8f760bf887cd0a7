"""Random actions on top of an intent: π = (1 - ε) intent + ε uniform."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import brentq

from cvxbirl.agents.base import Behaviour
from cvxbirl.agents.optimal import Noisy
from cvxbirl.model.mdp import MDP
from cvxbirl.model.outliers import GAP
from cvxbirl.numerics.arrays import Array, shares
from cvxbirl.planning.soft import softmax


@dataclass(frozen=True)
class Lapsing(Noisy):
    """Takes a softmax of βQ*, but now and then acts at random.

    Attributes:
        rate: ε, the chance of a random action.
        reach: in log-odds. Not even by chance does it take an action that loses more than this,
            such as a closed link priced at 9999.
    """

    rate: float = 0
    reach: float = np.inf

    @classmethod
    def fitted(cls, beta: float, q: Array, counts: Array) -> "Lapsing":
        """For the (n, A) counts of the visited states, and Q* there."""
        losses, taken = _losses(beta * q), counts > 0
        worse = losses[np.isfinite(losses) & (losses > 0)]
        reach = GAP * max(losses[taken].max(), np.median(worse)) if len(worse) else np.inf
        intent, uniform = softmax(beta * q)[0], _uniform_within(losses, reach)
        return cls(beta, fit_random_rate(intent[taken], uniform[taken], counts[taken])[0], reach)

    @property
    def details(self) -> dict[str, float]:
        return {"random_actions": self.rate}

    def _choose(self, mdp: MDP, values: Array, q: Array, best: Array) -> Behaviour:
        intent = super()._choose(mdp, values, q, best)
        uniform = _uniform_within(_losses(intent.q), self.reach) * mdp.available
        return replace(intent, policy=(1 - self.rate) * intent.policy + self.rate * uniform)


def _losses(q: Array) -> Array:
    return q.max(axis=1, keepdims=True) - q


def _uniform_within(losses: Array, reach: float) -> Array:
    return shares(1.0 * (np.isfinite(losses) & (losses <= reach)))


def fit_random_rate(intent: Array, uniform: Array, counts: Array) -> tuple[float, float]:
    """The ε that maximises Σ count log((1 - ε) intent + ε uniform) + log ε, and the mean loss.

    The last term stands for one more decision, taken at random, so that no action is ruled out.
    """

    def slope(rate: float) -> float:
        return counts @ ((uniform - intent) / (intent + rate * (uniform - intent))) + 1 / rate

    least = 1 / (counts.sum() + 2)  # the slope is positive here, whatever the intent
    rate = 1.0 if slope(1) >= 0 else brentq(slope, least, 1)
    return rate, float(-counts @ np.log(intent + rate * (uniform - intent)) / counts.sum())
