"""The likelihoods, one to a file. Multiply one by a prior to get a method.

A `Likelihood` (base.py) holds only its settings. Bound to a problem it gives an `Objective`
(objectives.py), which is either differentiable or a convex program (convex_form.py).
"""

from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.boltzmann import Boltzmann
from cvxbirl.likelihoods.bradley_terry import BradleyTerry
from cvxbirl.likelihoods.causal_maxent import CausalMaxEnt
from cvxbirl.likelihoods.decision_gap import DecisionGap
from cvxbirl.likelihoods.margin_planning import MarginPlanning
from cvxbirl.likelihoods.policy_margin import PolicyMargin
from cvxbirl.likelihoods.policy_mismatch import PolicyMismatch
from cvxbirl.likelihoods.q_likelihood import QLikelihood
from cvxbirl.likelihoods.trajectory_maxent import TrajectoryMaxEnt
from cvxbirl.likelihoods.value_gap import ValueGap
from cvxbirl.likelihoods.worst_feature_gap import WorstFeatureGap

__all__ = [
    "Boltzmann",
    "BradleyTerry",
    "CausalMaxEnt",
    "DecisionGap",
    "Likelihood",
    "MarginPlanning",
    "PolicyMargin",
    "PolicyMismatch",
    "QLikelihood",
    "TrajectoryMaxEnt",
    "ValueGap",
    "WorstFeatureGap",
]
