"""Corollary 1 and Theorem 2 as cvxpy objects, and every call to a solver."""
