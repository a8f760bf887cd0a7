import itertools

import cvxpy as cp
import numpy as np
import pytest
from oracles import dense, feature_array, random_actions, random_mdp
from scipy.optimize import linprog, minimize

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.optimise import solvers
from cvxbirl.priors import Box, Constrained, Fixed


def case(seed, size=3, discount=0.9, states=6):
    rng = np.random.default_rng(seed)
    mdp = random_mdp(rng, states, 3, discount, terminal=int(discount == 1))
    features = rng.standard_normal((*mdp.shape, size)) * mdp.available[..., None]
    weights = rng.uniform(-1, 1, size)
    if discount == 1:
        features[..., 0], weights = -5, np.append(1, weights[1:] / 2)
    return mdp, features, cb.plan(mdp, features @ weights).policy


def feature_values(mdp, features, policy):
    states = np.arange(mdp.n_states)
    chain = np.eye(mdp.n_states) - mdp.discount * dense(mdp)[states, policy]
    return np.linalg.solve(chain, features[states, policy] * ~mdp.ends[:, None])


def gain_rows(mdp, features, policy, states=None):
    values = feature_values(mdp, features, policy)
    gains = features + mdp.discount * dense(mdp) @ values - values[:, None]
    others = mdp.available & (np.arange(mdp.n_actions) != policy[:, None])
    if states is not None:
        others &= np.isin(np.arange(mdp.n_states), states)[:, None]
    return gains[others]


def most(rows, direction):
    return -linprog(-direction, rows, np.zeros(len(rows)), bounds=(-1, 1)).fun


def widest(rows):
    size = rows.shape[1]
    table = np.column_stack([rows, np.ones(len(rows))])
    bounds = [(-1, 1)] * size + [(None, 100)]
    return -linprog(-np.eye(size + 1)[-1], table, np.zeros(len(rows)), bounds=bounds).fun


@pytest.mark.parametrize("discount", [0, 0.9, 0.9999, 1])
@pytest.mark.parametrize("seed", range(4))
def test_every_query_agrees_with_a_dense_program_and_its_weights_certify(seed, discount):
    mdp, features, policy = case(seed, discount=discount)
    rows, rewards = gain_rows(mdp, features, policy), cb.RewardSet(mdp, policy, features)
    expected = [(-most(rows, -axis), most(rows, axis)) for axis in np.eye(3)]
    np.testing.assert_allclose(rewards.ranges(), expected, atol=1e-6)
    weights, margin = rewards.widest_margin()
    assert margin == pytest.approx(widest(rows), rel=1e-5)
    guess = np.random.default_rng(seed).uniform(-2, 2, 3)
    inside = {"type": "ineq", "fun": lambda w: -rows @ w}
    direct = minimize(
        lambda w: ((w - guess) ** 2).sum(),
        weights,
        bounds=[(-1, 1)] * 3,
        constraints=inside,
        tol=1e-13,
    )
    np.testing.assert_allclose(rewards.nearest(guess), direct.x, atol=1e-4)
    for found in (weights, rewards.nearest(guess)):
        assert cb.certify(mdp, features @ found, policy).verdict == "optimal"
    other = np.zeros(mdp.n_states, int)
    loss = mdp.start @ (
        feature_values(mdp, features, policy) - feature_values(mdp, features, other)
    )
    assert rewards.worst_regret(other) == pytest.approx(most(rows, loss), rel=1e-5, abs=1e-7)
    assert rewards.conflict() == []


@pytest.mark.parametrize("seed", range(8))
def test_a_conflict_is_infeasible_and_irreducible(seed):
    mdp, features, _ = case(seed, states=12)
    policy = random_actions(np.random.default_rng(seed), mdp)
    conflict = cb.RewardSet(mdp, policy, features).conflict()
    states = [state for state, _ in conflict]
    assert conflict == [(state, policy[state]) for state in states]
    assert widest(gain_rows(mdp, features, policy, states)) < 1e-8
    for rest in itertools.combinations(states, len(states) - 1):
        assert not rest or widest(gain_rows(mdp, features, policy, rest)) > 1e-8


def test_twin_actions_are_no_conflict_but_an_unbreakable_tie_is():
    moves = np.zeros((3, 3, 3))
    moves[0, :2, 1] = moves[0, 2, 2] = moves[1, 0, 1] = moves[2, 0, 2] = 1
    mdp = cb.MDP(moves, 0.5)
    assert cb.RewardSet(mdp, [0, 0, 0]).conflict() == []
    assert cb.RewardSet(mdp, [0, 0, 0]).widest_margin()[1] == pytest.approx(2)
    assert cb.RewardSet(mdp, [0, 0, 0], [[0], [1], [1]]).conflict() == [(0, 0)]


def test_a_flat_prior_gives_infinite_ranges():
    mdp = cb.MDP(np.ones((1, 2, 1)), 0.5)
    rewards = cb.RewardSet(mdp, [0], [[[1], [0]]], cb.priors.Flat())
    assert rewards.ranges().tolist() == [[0, np.inf]]
    assert rewards.nearest([-3]) == pytest.approx(0, abs=1e-5)
    with pytest.raises(ValueError, match="Box"):
        rewards.widest_margin()
    with pytest.raises(ValueError, match="No weights"):
        cb.RewardSet(mdp, [0], [[[1], [0]]], cb.priors.Box(-2, -1)).ranges()


def test_a_mixed_policy_forces_its_actions_to_tie():
    mdp = cb.MDP(np.ones((1, 3, 1)), 0.5)
    rewards = cb.RewardSet(mdp, [[0.5, 0.5, 0]], np.eye(3)[None])
    assert rewards.range_of([1, -1, 0]) == pytest.approx((0, 0), abs=1e-8)
    assert rewards.range_of([1, 0, -1]) == pytest.approx((0, 2), abs=1e-8)


def test_a_weight_per_state_takes_the_sparse_form(monkeypatch):
    monkeypatch.setattr(switches, "SMALL_MATRIX", 0)
    mdp = cb.worlds.gridworld(12).mdp
    policy = cb.plan(mdp, np.random.default_rng(0).standard_normal(144)).policy
    weights, margin = cb.RewardSet(mdp, policy).widest_margin()
    q = np.sort(cb.plan(mdp, weights).q, axis=1)
    leads = q[:, -1:] - q[:, :-1]
    assert leads[leads > 1e-12].min() == pytest.approx(margin, rel=1e-5)
    assert cb.certify(mdp, weights, policy).verdict == "optimal"


def machines():
    world = cb.worlds.machine_replacement()
    policy, features = cb.plan(world.mdp, world.reward).policy, feature_array(world)
    rows = gain_rows(world.mdp, features, policy)
    ratios = -rows[:, 0] / np.where(rows[:, 1], rows[:, 1], np.nan)
    return world, policy, (ratios[rows[:, 1] < 0].max(), ratios[rows[:, 1] > 0].min())


@pytest.mark.parametrize(
    "prior",
    [
        Box([1, 0], [1, 1e9]),
        Box([1, -np.inf], [1, np.inf]),
        Fixed({"replacement_cost": 1}),
        Fixed({"replacement_cost": 1}) * cb.priors.Auto(),
        Constrained(lambda w: [w[0] == 1, w[0] + w[1] <= 1e5]),
        Constrained(lambda w: [w[0] == 1, cp.norm(w) <= 1e5]),
        Constrained(lambda w: [w[0] == 1, cp.square(w[0]) <= 10 * w[1]]),
    ],
    ids=repr,
)
def test_a_bound_that_does_not_bind_changes_nothing(prior):
    world, policy, upkeep = machines()
    rewards = cb.RewardSet(world.mdp, policy, world.features, prior)
    assert rewards.conflict() == []
    assert rewards.ranges()[1] == pytest.approx(upkeep)
    assert rewards.nearest([1, 7])[1] == pytest.approx(upkeep[1])


def test_a_range_is_infinite_only_along_a_ray():
    world, policy, upkeep = machines()

    def greatest(constraint):
        prior = Constrained(lambda w: [constraint(w)])
        return cb.RewardSet(world.mdp, policy, world.features, prior).range_of([1, 0])[1]

    assert greatest(lambda w: w <= 1e15) == pytest.approx(1e15)
    assert greatest(lambda w: w[0] - w[1] <= 1e9) == pytest.approx(1e9 / (1 - upkeep[1]))
    assert greatest(lambda w: cp.abs(w[0] - w[1]) <= 1e3) == pytest.approx(1e3 / (1 - upkeep[1]))
    assert greatest(lambda w: cp.norm(w) <= 1e5) == pytest.approx(1e5 / np.hypot(1, upkeep[0]))
    assert greatest(lambda w: cp.abs(w[0] - w[1]) <= 1e9) == pytest.approx(1e9 / (1 - upkeep[1]))
    assert greatest(lambda w: w[0] >= w[1]) == np.inf
    assert greatest(lambda w: cp.abs(w[1]) <= w[0] + 1) == np.inf


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("signed", [False, True])
def test_a_simplex_at_any_scale(scale, signed):
    world, policy, upkeep = machines()
    features = feature_array(world) * [1, scale]
    rewards = cb.RewardSet(world.mdp, policy, features, cb.priors.Simplex(signed))
    assert rewards.conflict() == []
    assert rewards.ranges()[:, 1] == pytest.approx(
        [scale / (scale + upkeep[0]), upkeep[1] / (scale + upkeep[1])], 1e-6, 0
    )


def test_relative_ranges_follow_a_feature_s_units_and_ignore_its_origin():
    world, policy, _ = machines()
    features = feature_array(world)
    rows = gain_rows(world.mdp, features, policy)
    scale = {"A_eq": [-rows.mean(axis=0)], "b_eq": [1], "bounds": (None, None)}
    ends = [
        [s * linprog(s * k, rows, 0 * rows[:, 0], **scale).fun for s in (1, -1)] for k in np.eye(2)
    ]
    changed = np.dstack([features * [1e8, 1] + [0, 100], np.ones(world.mdp.shape)])
    found = cb.RewardSet(world.mdp, policy, changed).relative_ranges()
    np.testing.assert_allclose(found * [[1e8], [1], [1]], [*ends, [0, 0]], rtol=1e-6)


@pytest.mark.parametrize("prior", [Box(-1, 1), cb.priors.Flat(), Box(0, 1e9)], ids=repr)
def test_a_set_in_which_all_actions_tie_gives_no_all_clear(prior):
    mixed = cb.RewardSet(cb.MDP([[[1.0], [1.0]]], 0.5), [[0.9, 0.1]], [[[1.0], [0.0]]], prior)
    mdp = cb.MDP(np.eye(2)[:, None].repeat(2, axis=1), 0.5)
    torn = cb.RewardSet(mdp, [0, 1], [[[1, 1], [0, 1]]] * 2, prior)  # the second is a constant
    for query in (lambda: mixed.worst_regret([1]), lambda: torn.worst_regret([1, 0])):
        with pytest.raises(cb.UnexplainedError, match="all actions tie"):
            query()
    with pytest.raises(cb.UnexplainedError, match="all actions tie"):
        torn.relative_ranges()


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (Box(0, 1) * Fixed({"upkeep_cost": 2}), "No weights meet"),
        (Constrained(lambda w: [w[0] >= w[1] + 1, w[1] >= w[0]]), "No weights meet"),
        (Constrained(lambda w: [w[0] == cp.Variable(integer=True)]), "integer"),
    ],
)
def test_a_prior_that_gives_no_convex_set_is_refused(prior, message):
    world, policy, _ = machines()
    with pytest.raises(cb.InputError, match=message):
        cb.RewardSet(world.mdp, policy, world.features, prior).ranges()


def test_a_solver_that_only_says_infeasible_is_not_believed(monkeypatch):
    world, policy, _ = machines()
    monkeypatch.setattr(solvers, "_attempts", lambda *program: [("HIGHS", "infeasible")])
    with pytest.raises(cb.SolverError, match="passed its check"):
        cb.RewardSet(world.mdp, policy, world.features).conflict()


def test_its_constraints_give_the_same_range_in_cvxpy():
    world, policy, upkeep = machines()
    rewards = cb.RewardSet(world.mdp, policy, world.features, Box([0, 0], [1e8, np.inf]))
    weights = cp.Variable(2)
    program = cp.Problem(cp.Maximize(weights[1]), rewards.constraints(weights))
    assert program.solve(solver="HIGHS") == pytest.approx(1e8 * upkeep[1])
    with pytest.raises(cb.InputError, match=r"cp.Variable\(2\)"):
        rewards.constraints(cp.Variable(3))


@pytest.mark.parametrize("seed", range(2))
def test_the_sparse_form_agrees_with_the_matrix(seed, monkeypatch):
    mdp, features, policy = case(seed, discount=[0.9, 1][seed % 2])
    prior = Box([-1, -np.inf, -1e6], [1, np.inf, 1e6])
    matrix = cb.RewardSet(mdp, policy, features, prior)
    monkeypatch.setattr(switches, "FEW_WEIGHTS", 0)
    monkeypatch.setattr(switches, "SMALL_MATRIX", 0)
    sparse = cb.RewardSet(mdp, policy, features, prior)
    for query in ("ranges", "relative_ranges"):
        np.testing.assert_allclose(getattr(sparse, query)(), getattr(matrix, query)(), atol=1e-7)
    assert sparse.nearest([2, 2, 2]) == pytest.approx(matrix.nearest([2, 2, 2]), abs=1e-4)
    assert sparse.worst_regret(0 * policy) == pytest.approx(matrix.worst_regret(0 * policy))


def test_a_curved_constraint_gives_the_ranges_of_the_bound_that_it_amounts_to():
    world = cb.worlds.machine_replacement(8)
    policy = cb.plan(world.mdp, world.reward).policy
    curved, bound = Constrained(lambda w: [cp.inv_pos(w[1]) <= 4]), Box([-np.inf, 0.25], np.inf)
    found, expected = (
        cb.RewardSet(world.mdp, policy, world.features, prior).ranges() for prior in (curved, bound)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)
