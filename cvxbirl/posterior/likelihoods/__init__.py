"""The likelihoods, one to a file. Multiply one by a prior to get a method."""

from cvxbirl.posterior.base import Likelihood
from cvxbirl.posterior.likelihoods.boltzmann import Boltzmann
from cvxbirl.posterior.likelihoods.causal_maxent import CausalMaxEnt
from cvxbirl.posterior.likelihoods.decision_gap import DecisionGap
from cvxbirl.posterior.likelihoods.policy_mismatch import PolicyMismatch
from cvxbirl.posterior.likelihoods.q_likelihood import QLikelihood
from cvxbirl.posterior.likelihoods.trajectory_maxent import TrajectoryMaxEnt
from cvxbirl.posterior.likelihoods.value_gap import ValueGap
from cvxbirl.posterior.likelihoods.worst_feature_gap import WorstFeatureGap

__all__ = [
    "Boltzmann",
    "CausalMaxEnt",
    "DecisionGap",
    "Likelihood",
    "PolicyMismatch",
    "QLikelihood",
    "TrajectoryMaxEnt",
    "ValueGap",
    "WorstFeatureGap",
]
