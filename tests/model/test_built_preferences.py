"""A builder leaves a compared trajectory the ending that it had, and not its expectation."""

from itertools import permutations

import numpy as np
import pytest

import cvxbirl as cb

MOVES = np.zeros((4, 2, 4))  # state 2 is success, and state 3 failure
MOVES[0] = [[0, 0.2, 0.4, 0.4], [0.1, 0.1, 0.7, 0.1]]
MOVES[1] = [[0.5, 0, 0.25, 0.25], [0, 0.5, 0.5, 0]]
MODEL = cb.MDP(MOVES, 0.9, terminal=[2, 3])
ON_STATES = np.array([[0, 1], [0, 2], [1, 0], [-3, 0.5]])
ON_PAIRS = np.arange(16.0).reshape(4, 2, 2)
WON, LOST = [(0, 0), (1, 0), (2, None)], [(0, 1), (3, None)]
UNSEEN, STOPPED = [(0, 0), (1, 1)], [(0, 0), (1, 1), (1, None)]
JUDGED = [(WON, LOST), (UNSEEN, LOST), (WON, STOPPED)]
BUILDERS = {
    "horizon": lambda problem: problem.with_horizon(2),
    "history": lambda problem: problem.with_history(1),
    "stack": lambda problem: cb.stack({"only": problem}),
}


def returns(walk, by_step, moves=lambda step: MOVES):
    """Discounted features, added up one step at a time."""
    total = np.zeros(2)
    for step, (state, action) in enumerate(walk):
        if action is None:
            break
        features = by_step(step)
        if features.ndim == 3:
            total += 0.9**step * features[state, action]
            continue
        seen = step + 1 < len(walk)
        outcome = np.eye(4)[walk[step + 1][0]] if seen else moves(step)[state, action]
        total += 0.9**step * (features[state] + 0.9 * outcome[2:] @ features[2:])
    return total


def leads(*how):
    return np.array([returns(better, *how) - returns(worse, *how) for better, worse in JUDGED])


def differences(problem):
    return problem.preferences.differences(problem.features).toarray()


def judged(features=ON_STATES, **more):
    return cb.Problem(MODEL, None, features, preferences=JUDGED).replace(**more)


def best_value(problem):
    reward = problem.features.reward(np.array([1.0, -0.3]))
    return problem.start @ cb.plan(problem.mdp, reward).values


@pytest.mark.parametrize("name", BUILDERS)
def test_the_weight_of_success_is_the_log_odds_of_the_judgements(name):
    moves = np.zeros((3, 2, 3))
    moves[0] = [[0, 0.5, 0.5], [0, 0.8, 0.2]]
    won, lost = [(0, 0), (1, None)], [(0, 1), (2, None)]
    problem = cb.Problem(
        cb.MDP(moves, 1, terminal=[1, 2]),
        features=[[0], [1], [0]],
        preferences=[(won, lost, 88), (lost, won, 12)],
    )
    fit = cb.fit(BUILDERS[name](problem), "bradley-terry")
    assert fit.weights == pytest.approx([np.log(88 / 12)], rel=1e-5)


@pytest.mark.parametrize("order", list(permutations(BUILDERS)), ids="-".join)
def test_builders_in_any_order_keep_the_returns_also_with_goals_and_in_a_folder(order, tmp_path):
    problem = judged(demos=cb.Demonstrations([[(1, 1), (2, None)]], goals=[2]))
    for name in order:
        problem = BUILDERS[name](problem)
        np.testing.assert_allclose(differences(problem), leads(lambda step: ON_STATES))
    cb.save(problem, tmp_path)
    np.testing.assert_allclose(differences(cb.load(tmp_path)), leads(lambda step: ON_STATES))


@pytest.mark.parametrize("name", BUILDERS)
def test_a_stack_of_features_on_states_and_on_pairs_keeps_the_returns_of_each(name, tmp_path):
    groups = {"a": judged(), "b": judged(ON_PAIRS, feature_names=["1", "0"])}
    built = BUILDERS[name](cb.stack(groups))
    expected = np.vstack([leads(lambda step: ON_STATES), leads(lambda step: ON_PAIRS)[:, ::-1]])
    np.testing.assert_allclose(differences(built), expected)
    cb.save(built, tmp_path)
    np.testing.assert_allclose(differences(cb.load(tmp_path)), expected)
    unjudged = cb.stack({key: group.replace(preferences=None) for key, group in groups.items()})
    assert best_value(built) == pytest.approx(best_value(BUILDERS[name](unjudged)))


@pytest.mark.parametrize(
    "by_step",
    [
        lambda step: ON_STATES,
        lambda step: ON_STATES * [[1 + step], [2 - step], [1], [1]],
        lambda step: ON_STATES * (1 + step),
        lambda step: ON_STATES if step else ON_PAIRS,
    ],
    ids=["same", "same endings", "changing endings", "both kinds"],
)
def test_features_and_moves_that_vary_by_step_keep_the_observed_ending(by_step):
    def moves(step):
        return MOVES if step else (MOVES + MOVES[:, ::-1]) / 2

    built = judged().with_horizon(3, features=by_step, transitions=moves)
    np.testing.assert_allclose(differences(built), leads(by_step, moves))
    unjudged = judged(preferences=None).with_horizon(3, features=by_step, transitions=moves)
    assert best_value(built) == pytest.approx(best_value(unjudged))


def test_a_changing_goal_stays_one_state_unless_a_judge_would_see_luck_in_it():
    trips = cb.Demonstrations([[(1, 1), (2, None)]], goals=[2])
    with pytest.raises(cb.InputError, match='goal "2" vary by step'):
        judged(demos=trips).with_horizon(3, features=lambda step: ON_STATES * (1 + step))
    certain = cb.MDP(np.eye(4)[[[1, 3], [2, 2], [2, 2], [3, 3]]], 0.9, terminal=[2, 3])
    problem = cb.Problem(certain, trips, ON_STATES, preferences=[(WON, LOST)])
    built = problem.with_horizon(3, features=lambda step: ON_STATES * (1 + step))
    np.testing.assert_allclose(differences(built), leads(lambda step: ON_STATES * (1 + step))[:1])


@pytest.mark.parametrize("name", BUILDERS)
def test_a_known_reward_on_arrival_follows_a_change_of_the_model(name):
    built = BUILDERS[name](judged(reward=[0, 0, 1, 0]))
    sooner = built.mdp.replace(discount=0.5)
    direct = BUILDERS[name](judged(reward=[0, 0, 1, 0], mdp=MODEL.replace(discount=0.5)))
    expected = cb.plan(direct.mdp, direct.reward).values
    np.testing.assert_allclose(cb.plan(sooner, built.reward).values, expected)


@pytest.mark.parametrize("endless", ["allowed", "forbidden", None])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_builder_keeps_whether_a_policy_may_go_on_for_ever(name, endless):
    problem = cb.Problem(MODEL.replace(discount=1, endless=endless))
    assert BUILDERS[name](problem).mdp.endless == endless


def test_groups_must_agree_on_endless_where_they_set_it_and_it_matters():
    def stacked(discount, *rules):
        models = {str(rule): MODEL.replace(discount=discount, endless=rule) for rule in rules}
        return cb.stack({name: cb.Problem(model) for name, model in models.items()})

    assert stacked(1, None, "forbidden").mdp.endless == "forbidden"
    assert stacked(0.9, "allowed", "forbidden").mdp.endless is None
    with pytest.raises(cb.InputError, match='in "allowed", but not in "forbidden"'):
        stacked(1, "allowed", None, "forbidden")
