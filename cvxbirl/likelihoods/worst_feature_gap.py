"""The paper's f_G = min_i (V_i^π - V_i^E): the likelihood of MWAL (Lemma 3)."""

from dataclasses import dataclass

from cvxbirl.errors import InputError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.value_gap import ValueGapObjective
from cvxbirl.model.problem import Problem
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.master import Link


@dataclass(frozen=True)
class WorstFeatureGap(Likelihood):
    """The game max_π min_w w·(V^π - V^E), in which the prior's support is the opponent's choice.

    f_G is piecewise constant in the weights, and its best policy may be mixed. By duality the
    opponent's weights maximise f_V, and the multipliers of that program are the policy's occupancy.
    """

    def objective(self, problem: Problem, cache: bool = True) -> "_Game":
        if problem.has_goals:
            raise InputError(
                "mwal answers with one mixed policy, but trajectories with goals need one for each "
                "goal. Use max-margin or causal-maxent, or fit each goal apart."
            )
        return _Game(problem, Link(), 0, cache)


class _Game(ValueGapObjective):
    is_game = True

    def check_prior(self, prior: LogDensity) -> None:
        if not prior.is_uniform or not (prior.is_bounded or prior.custom):
            raise InputError(
                "WorstFeatureGap is a game against the worst weights in a bounded set, so its "
                "prior must be such a set, with no density. Use Simplex or Box."
            )
