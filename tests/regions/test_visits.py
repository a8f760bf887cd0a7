import numpy as np
import pytest
from generator import case
from oracles import dense

import cvxbirl as cb
from cvxbirl.regions.visits import completed_occupancy


@pytest.mark.parametrize("seed", range(30))
def test_the_completed_occupancy_meets_the_flow_equations(seed):
    problem = case(seed).problem.stacked
    mdp, visits = problem.mdp, completed_occupancy(problem)
    arrivals = problem.start + mdp.discount * np.tensordot(visits, dense(mdp), 2)
    np.testing.assert_allclose(visits.sum(axis=1), arrivals * ~mdp.ends, rtol=1e-9, atol=1e-12)


def test_a_record_cut_inside_a_loop_is_given_a_way_out():
    mdp = cb.MDP([[[1, 0], [0, 1]], [[0, 0], [0, 0]]], 1, terminal=[1])
    visits = completed_occupancy(cb.Problem(mdp, [[(0, 0)] * 3]))
    np.testing.assert_allclose(visits[0], [7, 1])  # 3.5 stays to each 0.5 exit
