"""Pictures of rewards, fits, posterior draws and studies. They need the `plot` extra."""

from cvxbirl.studies.plots.draws import posterior_grid, weights
from cvxbirl.studies.plots.fits import frequencies, regions
from cvxbirl.studies.plots.graphs import graph
from cvxbirl.studies.plots.grids import grid
from cvxbirl.studies.plots.sweeps import regret, sweep

__all__ = [
    "frequencies",
    "graph",
    "grid",
    "posterior_grid",
    "regions",
    "regret",
    "sweep",
    "weights",
]
