"""Fitting: the named methods, the optimisers and their result."""
