import numpy as np
import pytest
from oracles import feature_array, random_problem

import cvxbirl as cb
from cvxbirl.fitting.parsing import parse_prior

P = cb.priors


@pytest.mark.parametrize("size", [3, 250])
@pytest.mark.parametrize("terminal", [0, 1])
def test_a_centred_norm_is_the_variance_of_the_reward_where_nothing_ends(size, terminal):
    problem = random_problem(0, features=size, states=120, terminal=terminal, count=1)
    problem = problem.replace(features=feature_array(problem) + 100)
    weights = np.random.default_rng(0).standard_normal(size)
    reward = problem.features.reward(weights)[problem.mdp.available]
    plain, centred = (P.RewardNorm(2, c).density(problem.features) for c in (False, True))
    assert plain.value(weights) == pytest.approx(-2 * np.mean(reward**2))
    assert centred.value(weights) == pytest.approx(
        -2 * (np.mean(reward**2) if terminal else reward.var())
    )


def test_a_centred_norm_still_holds_a_constant_that_the_features_can_express():
    world = cb.worlds.gridworld()
    assert P.RewardNorm(centred=True).density(world.features).value(np.ones(16)) == pytest.approx(
        -1
    )


def test_fixed_names_its_features():
    features = cb.worlds.machine_replacement().features
    density = P.Fixed({"upkeep_cost": 2}).density(features)
    assert (density.support.low.tolist(), density.support.high.tolist()) == (
        [-np.inf, 2],
        [np.inf, 2],
    )
    with pytest.raises(cb.InputError, match='Did you mean "upkeep_cost"'):
        P.Fixed({"upkeep": 2}).density(features)
    with pytest.raises(cb.InputError, match="finite number"):
        P.Fixed({"upkeep_cost": np.nan})


def test_a_prior_prints_on_one_line_that_reads_back():
    assert len(repr(P.Gaussian(np.linspace(1, 2, 200)))) < 150
    prior = P.RewardNorm(2.5, centred=True) * P.Fixed({"U turn": -20}) * P.Box([0, 1], np.inf)
    assert parse_prior(repr(prior)) == prior
    assert parse_prior("FIXED(Cost=1)") == P.Fixed({"Cost": 1})
