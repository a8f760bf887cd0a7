"""Likelihoods and priors, whose product is an IRL method."""
