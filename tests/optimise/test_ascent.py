"""Newton's method and the bundle method, on plain functions with known maxima."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import rosen, rosen_der, rosen_hess

from cvxbirl.numerics.symmetric import Implicit
from cvxbirl.optimise.bundle import bundle
from cvxbirl.optimise.concave import OutsideDomain, Plane
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.newton import newton
from cvxbirl.optimise.support import Support
from cvxbirl.optimise.target import Target
from cvxbirl.optimise.trace import Trace

seeded = settings(max_examples=15, deadline=None, derandomize=True)


@dataclass
class Plain:
    value: float
    gradient: np.ndarray
    minus_hessian: np.ndarray

    def __post_init__(self):
        values, axes = np.linalg.eigh(self.minus_hessian)
        self.information = Implicit.of(lambda: self.minus_hessian)
        self.curvature = Implicit.of(lambda: (axes * np.abs(values)) @ axes.T)


def target(function, size, dense=True, **bounds):
    flat = LogDensity.uniform(Support.of(size, **bounds))
    return Target(
        flat, np.ones(size), np.zeros((size, 0)), function=lambda w, warm: function(w), dense=dense
    )


@pytest.mark.parametrize("dense", [True, False])
def test_newton_finds_the_bottom_of_rosenbrocks_valley(dense):
    valley = target(lambda w: Plain(-rosen(w), -rosen_der(w), rosen_hess(w)), 3, dense)
    found = newton(valley, np.array([-1.2, 1, -1]), Trace())
    assert found.converged
    np.testing.assert_allclose(found.at.weights, 1, atol=1e-5)


@seeded
@given(st.integers(0, 10**6), st.booleans())
def test_newton_in_a_box_agrees_with_a_quadratic_program(seed, dense):
    rng = np.random.default_rng(seed)
    rows, right = rng.standard_normal((8, 5)), 3 * rng.standard_normal(8)
    low, high = np.array([-1, -1, -1, 0.5, -np.inf]), np.array([1, 1, 1, 0.5, np.inf])

    def function(w):
        misfit = rows @ w - right
        return Plain(-misfit @ misfit, -2 * misfit @ rows, 2 * rows.T @ rows)

    w = cp.Variable(5)
    box = [w[:4] >= low[:4], w[:4] <= high[:4]]
    least = cp.Problem(cp.Minimize(cp.sum_squares(rows @ w - right)), box).solve("CLARABEL")
    found = newton(target(function, 5, dense, low=low, high=high), low.clip(0), Trace())
    assert found.converged and found.at.value == pytest.approx(-least, rel=1e-6)


@seeded
@given(st.integers(0, 10**6))
def test_the_bundle_method_stops_on_the_kink_of_a_concave_function(seed):
    rng = np.random.default_rng(seed)
    slopes, heights = 2 * rng.standard_normal((6, 3)), rng.standard_normal(6)

    def function(w):
        lowest = np.argmin(heights + slopes @ w)
        return Plain(
            heights[lowest] + slopes[lowest] @ w - w @ w / 2, slopes[lowest] - w, np.eye(3)
        )

    w = cp.Variable(3)
    best = cp.Problem(cp.Maximize(cp.min(heights + slopes @ w) - cp.sum_squares(w) / 2))
    found = bundle(target(function, 3), np.ones(3), Trace())
    assert found.converged and found.at.value == pytest.approx(best.solve("CLARABEL"), abs=1e-6)


def test_a_feasibility_cut_lets_the_ascent_follow_the_edge_of_the_domain():
    def function(w):
        if w[0] > 1:
            raise OutsideDomain(Plane(-1 + 1e-9, np.array([1.0, 0])))
        return Plain(-np.sum((w - 3) ** 2), -2 * (w - 3), 2 * np.eye(2))

    found = bundle(target(function, 2), np.full(2, 0.5), Trace())
    np.testing.assert_allclose(found.at.weights, [1, 3], atol=1e-4)


@pytest.mark.parametrize("climb", [newton, bundle])
def test_the_iteration_limit_is_reported(climb):
    valley = target(lambda w: Plain(-rosen(w), -rosen_der(w), rosen_hess(w)), 2)
    trace = Trace(max_iterations=2)
    assert not climb(valley, np.array([-1.2, 1]), trace).converged
    assert trace.reached_limit and trace.iterations == 2
