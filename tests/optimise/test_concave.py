"""The convex optimisers on plain functions, against cvxpy and closed forms."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

from cvxbirl.optimise import cutting_planes, interior, polyhedral, solvers
from cvxbirl.optimise.basis import reduced_basis
from cvxbirl.optimise.concave import Concave, Link, NoMaximum, OutsideDomain, Plane
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.normal_equations import NormalEquations
from cvxbirl.optimise.polyhedral import Infeasible, Polyhedral
from cvxbirl.optimise.trace import Trace

RNG = np.random.default_rng(0)
TABLE, DATA = RNG.standard_normal((40, 3)), RNG.standard_normal(40)
RIDGE = LogDensity.flat(3, root=sp.eye_array(3, format="csr"), target=np.ones(3))


def target(prior, **more):
    return Concave(prior, np.ones(3), negligible=0.01, **more)


def deviations(weights):
    return -cp.norm1(TABLE @ weights - DATA), []


def deviations_oracle(weights, accuracy=0):
    signs = np.sign(TABLE @ weights - DATA)
    plane = Plane(signs @ DATA, -signs @ TABLE)
    return plane(weights), plane


ROUTES = {
    "cvxpy": lambda goal: polyhedral.maximise(goal, Polyhedral.of(deviations, 3)),
    "interior": lambda goal: interior.maximise(goal, Polyhedral.of(deviations, 3)),
    "planes": lambda goal: cutting_planes.maximise(goal, deviations_oracle, np.zeros(3)),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("low", "beta"), [(-np.inf, 1), (0, 0.1)])
def test_each_optimiser_brackets_the_optimum_of_a_ridge_regression(route, low, beta):
    w = cp.Variable(3)
    goal = beta * deviations(w)[0] - cp.sum_squares(w - 1)
    best = cp.Problem(cp.Maximize(goal), [w >= max(low, -99)]).solve(solver="CLARABEL")
    answer = ROUTES[route](
        target(RIDGE.with_bounds(np.full(3, low), np.full(3, np.inf)), link=Link(1, beta))
    )
    assert answer.converged and answer.gap <= 1e-6 * abs(best)
    assert answer.value - 1e-7 <= best <= answer.bound + 1e-7


def test_cutting_planes_follow_feasibility_cuts_to_a_far_corner():
    def oracle(weights, accuracy=0):
        if (weights > 500).any():
            raise OutsideDomain(Plane(-500, np.eye(3)[weights.argmax()]))
        return weights.sum(), Plane(0, np.ones(3))

    answer = cutting_planes.maximise(target(LogDensity.flat(3)), oracle, np.zeros(3))
    assert answer.converged and answer.value == pytest.approx(1500, rel=1e-6)


def test_a_limit_on_iterations_is_recorded_and_the_bound_still_holds():
    trace, best = Trace(3), ROUTES["cvxpy"](target(RIDGE)).value
    answer = ROUTES["planes"](target(RIDGE, trace=trace))
    assert trace.reached_limit and not answer.converged and answer.value < best < answer.bound


def test_no_maximum_and_no_solution_are_told_apart():
    flat = target(LogDensity.flat(3))
    with pytest.raises(NoMaximum):
        polyhedral.maximise(flat, Polyhedral.of(lambda w: (cp.min(w), [w >= 0]), 3))
    with pytest.raises(Infeasible):
        polyhedral.maximise(flat, Polyhedral.of(lambda w: (w[0], [w >= 1, cp.sum(w) <= 2]), 3))


def test_a_solver_that_wrongly_says_unbounded_is_not_believed(monkeypatch):
    honest, lies = solvers._attempts, [[("LIAR", "unbounded")]]
    monkeypatch.setattr(solvers, "_attempts", lambda *a: lies.pop() if lies else honest(*a))
    far = Polyhedral.of(lambda w: (cp.sum(w), [w <= 2000]), 3)
    assert polyhedral.maximise(target(LogDensity.flat(3)), far).value == pytest.approx(6000)


def test_the_normal_equations_are_solved_with_singletons_and_dense_rows():
    rng, size = np.random.default_rng(1), 400
    chain = sp.eye_array(size) - 0.5 * sp.eye_array(size, k=1)
    singles = sp.diags_array(rng.uniform(1, 2, size))
    blocks = [
        [chain, singles, rng.standard_normal((size, 2))],
        [chain.T, None, None],
        [None, sp.eye_array(size), None],
        [rng.standard_normal((2, size)), rng.standard_normal((2, size)), None],
    ]
    rows = sp.block_array(blocks, format="csr")
    quadratic = sp.diags_array(np.append(np.zeros(2 * size), [1, 2])).tocsr()
    quadratic.eliminate_zeros()
    scaling, right = rng.uniform(0.1, 10, rows.shape[0]), rng.standard_normal(rows.shape[1])
    equations = NormalEquations(rows, quadratic)
    x, y = equations.factor(scaling)(pull := rng.standard_normal(len(scaling)), right)
    np.testing.assert_allclose(y, pull - scaling * (rows @ x), atol=1e-7)
    np.testing.assert_allclose(quadratic @ x - y @ rows, right, atol=1e-7)
    assert len(equations.dense) == 2 and len(equations.single) > size / 2


def test_a_basis_drops_dependent_columns_and_keeps_a_date_beside_a_constant():
    days = np.arange(6.0)
    table = np.column_stack([1 + 0 * days, 20220701 + days, days**2, 2 * days**2])
    basis = reduced_basis(sp.csr_array(table), np.abs(table).max(axis=0))
    assert basis.columns.shape == (4, 3) and np.linalg.cond(table @ basis.columns) < 10
    coordinates = np.linalg.lstsq(table @ basis.columns, days + days**2)[0]
    np.testing.assert_allclose(basis.weights(coordinates), [-20220701, 1, 0.5, 0.25], rtol=1e-2)
    np.testing.assert_allclose(table @ basis.weights(coordinates), days + days**2, atol=1e-6)
    assert reduced_basis(sp.csr_array(TABLE), np.ones(3)) is None
