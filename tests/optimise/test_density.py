import cvxpy as cp
import numpy as np
import pytest

from cvxbirl.errors import InputError
from cvxbirl.optimise.density import LogDensity, nearest


def constrained(function):
    return LogDensity.flat(2, custom=(function,))


def test_the_nearest_point_of_a_disc_lies_on_the_ray_to_its_centre():
    disc = constrained(lambda w: [cp.norm(w) <= 1])
    np.testing.assert_allclose(nearest(disc, np.array([3.0, 4]), np.ones(2)), [0.6, 0.8], atol=1e-5)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_an_empty_support_is_refused_and_no_other(unit):
    zero, unit = np.zeros(2), np.full(2, unit)
    assert nearest(constrained(lambda w: [w[0] >= w[1] + 1]), zero, unit) @ [1, -1] >= 1 - 1e-6
    with pytest.raises(InputError, match="No weights meet"):
        nearest(constrained(lambda w: [w[0] >= w[1] + 1, w[1] >= w[0]]), zero + 1, unit * 0 + 1)


@pytest.mark.parametrize("kind", ["integer", "boolean"])
def test_discrete_variables_are_refused_as_not_convex(kind):
    whole = constrained(lambda w: [w == cp.Variable(2, **{kind: True})])
    with pytest.raises(InputError, match="integer or boolean"):
        nearest(whole, np.zeros(2), np.ones(2))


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
    density = constrained(function)
    assert [x for x in (-1, 0, 0.02, 1, 3) if density.contains(np.array([x, 1.0]))] == inside
