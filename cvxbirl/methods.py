"""The named methods, each a likelihood times a prior."""

from cvxbirl.fitting.methods import (
    DEFAULT,
    METHODS,
    apprenticeship,
    boltzmann,
    bradley_terry,
    causal_maxent,
    max_margin,
    maxent,
    maxent_paper,
    mmp,
    mmp_paper,
    mwal,
    ng_russell,
    ng_russell_lp,
    ng_russell_paper,
    policy_matching,
)

__all__ = [
    "DEFAULT",
    "METHODS",
    "apprenticeship",
    "boltzmann",
    "bradley_terry",
    "causal_maxent",
    "max_margin",
    "maxent",
    "maxent_paper",
    "mmp",
    "mmp_paper",
    "mwal",
    "ng_russell",
    "ng_russell_lp",
    "ng_russell_paper",
    "policy_matching",
]
