"""Exact certificates of optimality, and the set of rewards that fit a policy."""
