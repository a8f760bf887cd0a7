"""Maximum causal entropy (Ziebart 2010), which is also Rust's (1987) dynamic logit.

It is the loss of `Boltzmann` on the soft agent's Q-values. Trips with goals on a network have the
same likelihood, which route_choice.py works out with no copy of the model for each goal. On
other models, goal_copies.py copies it for a few goals at a time if all would not fit.
"""

from dataclasses import dataclass

from cvxbirl.agents.soft import Soft
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.boltzmann import Boltzmann
from cvxbirl.likelihoods.choices import SoftmaxChoices
from cvxbirl.likelihoods.goal_copies import GoalCopies
from cvxbirl.likelihoods.objectives import Differentiable
from cvxbirl.likelihoods.route_choice import Trips
from cvxbirl.model.problem import Problem
from cvxbirl.priors import Auto


@dataclass(frozen=True)
class CausalMaxEnt(Likelihood):
    """An expert who errs, and plans for that: Σ count(s,a) log softmax(Q_soft)(s,a).

    Q_soft = R + γT·V, where V = log Σ_a exp Q_soft. This is also the dynamic logit.
    """

    default_prior = Auto()

    def objective(self, problem: Problem) -> Differentiable:
        if Trips.suits(problem):
            return Trips(problem)
        if GoalCopies.suits(problem):
            return GoalCopies(problem)
        return SoftmaxChoices(Boltzmann(), Soft(), problem)
