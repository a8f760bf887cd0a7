"""Blocks of goals against a copy of the model for every goal at once."""

from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.likelihoods.goal_copies import GoalCopies
from cvxbirl.likelihoods.lessons import Lessons
from cvxbirl.likelihoods.route_choice import Trips

TRUTH = np.array([1.5, 1.0, 0.7, 3.0])


@cache
def roads(discount=1, stalling=0.0):
    """Trips to 5 of 6 goals. A move may stall, which leaves the traveller where it was."""
    world = cb.worlds.road_network(40, 6)
    mdp = world.mdp
    pairs = np.flatnonzero(mdp.available)
    stay = sp.csr_array((np.ones(len(pairs)), (pairs, pairs // mdp.n_actions)), mdp.given.shape)
    moves = (1 - stalling) * mdp.given + stalling * stay
    trips = cb.worlds.demonstrate(world.replace(mdp=mdp.replace(transitions=moves)), 150, 8, "soft")
    generator = np.random.default_rng(0)
    demos = trips.demos.select(generator.permutation(np.flatnonzero(trips.demos.goals != 45)))
    demos = demos.replace(weights=generator.uniform(0.5, 3, len(demos)))
    return trips.replace(demos=demos, mdp=trips.mdp.replace(discount=discount))


@pytest.fixture
def no_room(monkeypatch):
    """Two goals to a block, and no copy for every goal."""

    def stacked(problem, stacked=cb.Problem.stacked.func):
        assert problem.n_goals == 1
        return stacked(problem)

    def take_away():
        monkeypatch.setattr(cb.Problem, "can_stack", False)
        monkeypatch.setattr(cb.Problem, "stacked", property(stacked))
        monkeypatch.setattr(switches, "BLOCK_TRANSITIONS", 2 * roads().mdp.transitions.nnz)
        monkeypatch.setattr(switches, "IDENTIFIED_TRANSITIONS", 0)
        monkeypatch.setattr(switches, "FINITE_VALUE_TRANSITIONS", 0)

    return take_away


@pytest.mark.parametrize("discount", [1, 0.9])
def test_a_fit_in_blocks_is_that_of_all_the_copies(no_room, discount):
    problem = roads(discount, 0.2)
    whole = cb.fit(problem, "causal-maxent", restarts=0)
    no_room()
    blocks = cb.fit(problem, "causal-maxent", restarts=0)
    assert blocks.objective == pytest.approx(whole.objective)
    assert blocks.weights == pytest.approx(whole.weights, rel=1e-5)
    assert blocks.standard_errors == pytest.approx(whole.standard_errors, rel=1e-4)
    assert blocks.score(problem) == pytest.approx(whole.score(problem))


def test_groups_share_their_copies_and_keep_their_likelihood(monkeypatch):
    monkeypatch.setattr(switches, "BLOCK_TRANSITIONS", 0)
    trips = roads(0.9, 0.2)
    problem = cb.stack({n: trips.replace(demos=trips.demos.select([n])) for n in range(5)})
    likelihood = cb.likelihoods.CausalMaxEnt()
    objective = likelihood.objective(problem)
    assert isinstance(objective, GoalCopies) and len(objective.blocks) == 1
    shared, apart = objective.at(TRUTH), likelihood.objective(problem.stacked).at(TRUTH)
    for read in (
        lambda point: point.by_trajectory,
        lambda point: point.information.dense,
        lambda point: point.log_odds.dense,
        lambda point: point.scores.by_trajectory,
    ):
        np.testing.assert_allclose(read(shared), read(apart), rtol=1e-6, atol=1e-8)


def with_features_of_goals(problem):
    """A goal's appeal, a way into a goal that nobody has, and one of the ways into another."""
    mdp = problem.mdp
    into = mdp.transitions[:, mdp.terminal].toarray()
    one_way = np.arange(len(into)) == np.flatnonzero(into[:, 4])[0]
    unused = np.arange(len(into)) == np.flatnonzero(into[:, 5])[0]
    added = sp.csr_array(np.column_stack([into @ np.arange(6.0), unused, one_way]))
    names = [*problem.feature_names, "appeal", "unused", "one_way"]
    return problem.replace(features=sp.hstack([problem.features.given, added]), feature_names=names)


@pytest.mark.parametrize(
    ("discount", "stalling", "unseen"),
    [(1, 0, ["appeal", "unused"]), (1, 0.2, ["appeal", "unused"]), (0.9, 0, ["unused"])],
)
def test_a_large_network_names_the_features_that_only_tell_goals_apart(
    no_room, discount, stalling, unseen
):
    """With a discount, a greater appeal hurries the traveller, and so is seen."""
    problem = with_features_of_goals(roads(discount, stalling))
    no_room()
    fit = cb.fit(problem, "causal-maxent", restarts=0)
    assert len(fit.unidentified) == len(unseen)
    assert np.array(problem.feature_names)[fit.unidentified.any(axis=0)].tolist() == unseen


def test_a_null_direction_that_no_one_potential_explains_is_found(no_room, monkeypatch):
    """Two roads lead from each of two starts, to one goal each. No goal leaves any choice."""
    moves = np.zeros((4, 2, 4))
    moves[:2, 0, 2] = moves[:2, 1, 3] = 1
    features = np.zeros((4, 2, 1))
    features[0, 0] = -1
    demos = cb.Demonstrations([[(0, 0)], [(1, 1)]], goals=[2, 3])
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[2, 3]), demos, features)
    no_room()
    monkeypatch.setattr(switches, "BLOCK_TRANSITIONS", 0)
    assert cb.fit(problem, "causal-maxent").unidentified.tolist() == [[1]]


def test_ties_in_blocks_are_those_of_route_choice(no_room):
    no_room()
    trips = roads()
    problem = trips.replace(
        mdp=trips.mdp.replace(discount=1e-9),
        features=trips.features.given[:, [2]],
        feature_names=["left"],
    )
    ties = GoalCopies(problem).at(np.ones(1)).ties  # with no thought ahead, only left turns differ
    assert 0 < ties.sum() < len(ties)
    assert ties.tolist() == Trips(problem).at(np.ones(1)).ties.tolist()


def test_mmp_completes_trips_that_were_cut_short_a_block_at_a_time(no_room):
    trips = roads(0.9, 0.2)
    problem = trips.replace(demos=trips.demos.where(trips.demos.step < 2))
    whole = Lessons.of(problem, 1).visits
    no_room()
    np.testing.assert_allclose(Lessons.of(problem, 1).visits, whole, atol=1e-12)
