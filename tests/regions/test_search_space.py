"""The extent of a curved support is taken from no solver's word."""

import cvxpy as cp
import numpy as np
import pytest

from cvxbirl.optimise import solvers
from cvxbirl.optimise.support import Support
from cvxbirl.regions.search_space import SearchSpace


def disc():
    return SearchSpace.of(Support.of(2, custom=(lambda w: cp.norm(w) <= 3,)), np.ones(2))


@pytest.mark.parametrize("status", ["solved", "unbounded", "infeasible"])
def test_a_solver_that_is_wrong_does_not_move_a_discs_outline(status, monkeypatch):
    honest = solvers._attempts

    def wrong_first(goal, constraints, names):
        for variable in goal.variables():
            variable.value = np.zeros(variable.shape)  # feasible, but far from the maximum
        yield "HIGHS", status
        yield from honest(goal, constraints, names)

    monkeypatch.setattr(solvers, "_attempts", wrong_first)
    assert disc().outline == pytest.approx(np.array([[-3, -3], [3, 3]]))
    assert disc().rise(np.array([3.0, 4]), np.zeros(2)) == pytest.approx(15)


def test_a_side_with_no_end_has_an_infinite_outline():
    above = Support.of(2, custom=(lambda w: cp.square(w[0]) <= w[1],))
    low, high = SearchSpace.of(above, np.ones(2)).outline
    assert low[1] == pytest.approx(0, abs=1e-6)
    assert [low[0], *high] == [-np.inf, np.inf, np.inf]
