"""Pictures of rewards, fits and studies. They need the `plot` extra."""

from cvxbirl.studies.plots import frequencies, grid, regions, regret, weights

__all__ = ["frequencies", "grid", "regions", "regret", "weights"]
