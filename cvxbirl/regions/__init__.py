"""Choi and Kim (2011): Corollary 1, Theorems 2 and 3, and the convex programs built on them."""
