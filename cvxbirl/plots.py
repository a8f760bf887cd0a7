"""Pictures of rewards, fits and studies. They need the `plot` extra."""

from cvxbirl.studies.plots.fits import frequencies, regions, weights
from cvxbirl.studies.plots.graphs import graph
from cvxbirl.studies.plots.grids import grid
from cvxbirl.studies.plots.sweeps import regret

__all__ = ["frequencies", "graph", "grid", "regions", "regret", "weights"]
