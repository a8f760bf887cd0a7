import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

from cvxbirl.errors import InputError
from cvxbirl.optimise.support import LinearRows, Support


def constrained(function):
    return Support.of(2, custom=(function,))


def test_the_nearest_point_of_a_disc_lies_on_the_ray_to_its_centre():
    disc = constrained(lambda w: [cp.norm(w) <= 1])
    np.testing.assert_allclose(disc.nearest(np.array([3.0, 4]), np.ones(2)), [0.6, 0.8], atol=1e-5)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_an_empty_support_is_refused_and_no_other(unit):
    zero, unit = np.zeros(2), np.full(2, unit)
    assert constrained(lambda w: [w[0] >= w[1] + 1]).nearest(zero, unit) @ [1, -1] >= 1 - 1e-6
    with pytest.raises(InputError, match="No weights meet"):
        constrained(lambda w: [w[0] >= w[1] + 1, w[1] >= w[0]]).nearest(zero + 1, unit * 0 + 1)


@pytest.mark.parametrize("kind", ["integer", "boolean"])
def test_discrete_variables_are_refused_as_not_convex(kind):
    whole = constrained(lambda w: [w == cp.Variable(2, **{kind: True})])
    with pytest.raises(InputError, match="integer or boolean"):
        whole.nearest(np.zeros(2), np.ones(2))


@pytest.mark.parametrize(
    ("function", "inside"),
    [
        (lambda w: cp.inv_pos(w[0]) <= 50, [0.02, 1, 3]),
        (lambda w: w[0] ** 3 <= 8, [0, 0.02, 1]),
        (lambda w: cp.quad_over_lin(w[1], w[0]) <= 2, [1, 3]),
        (lambda w: cp.maximum(cp.inv_pos(w[0] - 0.5), w[1]) <= 1, [3]),
        (lambda w: cp.log(w[0]) >= -1, [1, 3]),
        (lambda w: w[0] ** 2 <= 4, [-1, 0, 0.02, 1]),
    ],
)
def test_a_support_ends_with_the_domain_of_its_functions(function, inside):
    support = constrained(function)
    assert [x for x in (-1, 0, 0.02, 1, 3) if support.contains(np.array([x, 1.0]))] == inside


AFFINE = {
    "difference": lambda w: w[0] - 2 * w[3] + 1,
    "cumsum": cp.cumsum,
    "diff": cp.diff,
    "matrix": lambda w: cp.reshape(w, (2, 2), order="C") @ np.array([[1, 2], [3, 4]]) - 1,
    "broadcast": lambda w: w[:, None] - np.arange(3)[None],
    "stack": lambda w: cp.vstack([w, w[::-1] / 2]),
    "convolve": lambda w: cp.convolve(np.array([1, 2]), w),
    "kron": lambda w: cp.kron(np.array([[1, 2]]), cp.reshape(w, (2, 2), order="F")),
    "trace": lambda w: cp.trace(cp.diag(w)),
    "mean": cp.mean,
}


@pytest.mark.parametrize("name", AFFINE)
def test_separated_rows_have_the_values_of_the_users_expression(name):
    affine, weights = AFFINE[name], np.array([0.3, -1.1, 2.0, 0.7])
    support = Support.of(4, custom=(lambda w: [affine(w) <= 5, cp.norm(w) <= 3],)).separated
    expected = np.ravel(affine(cp.Constant(weights)).value, order="F") - 5
    np.testing.assert_allclose(support.rows.violations(weights), expected)
    assert len(support.custom_constraints(cp.Variable(4))) == 1


SUPPORTS = {
    "box": Support.of(2, low=np.array([-0.5, -np.inf]), high=np.array([1.0, 0.2])),
    "ball": Support.of(2, unit_ball=True),
    "row": Support.of(2, rows=LinearRows(sp.csr_array([[1.0, -2]]), np.ones(1), np.zeros(1, bool))),
    "mixed": constrained(lambda w: [w[0] >= w[1], cp.sqrt(w[0]) >= w[1] + 0.5]),
}


@pytest.mark.parametrize("name", SUPPORTS)
@pytest.mark.parametrize("basis", [np.array([[1.0, 2, 0], [0, -1, 1]]), np.eye(3)[[2, 0]]])
def test_a_change_of_variables_and_a_separation_keep_the_set(name, basis):
    support, points = SUPPORTS[name], np.random.default_rng(0).normal(0, 0.7, (25, 3))
    inside = [support.contains(basis @ z) for z in points]
    assert 0 < sum(inside) < len(points)
    assert [support.in_basis(basis).contains(z) for z in points] == inside
    assert [support.separated.contains(basis @ z) for z in points] == inside
