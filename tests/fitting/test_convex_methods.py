import cvxpy as cp
import numpy as np
import programs
import pytest
from oracles import DATA, dense, feature_array, needs_data, random_problem

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.model.rewards import pair_reward
from cvxbirl.optimise import solvers
from cvxbirl.studies.metrics import SolvedReward

L, P = cb.likelihoods, cb.priors
named = pytest.mark.parametrize("method", ["ng-russell", "max-margin"])


@named
@pytest.mark.parametrize("seed", range(3))
def test_a_named_method_equals_its_program_written_directly(method, seed):
    problem = random_problem(seed, gaps=False, count=4)
    weights = cp.Variable(3)
    goal, constraints = programs.decision_gap(problem, weights, method == "ng-russell")
    reward = feature_array(problem).reshape(15, 3) @ weights
    variance = cp.sum_squares(reward - cp.sum(reward) / 15) / 15
    value = next(programs.maximum(goal - variance, constraints))
    fit = cb.fit(problem, method)
    assert fit.objective == pytest.approx(value, rel=1e-6)
    np.testing.assert_allclose(fit.weights, weights.value, atol=1e-4)


def linear_limits(w):
    return [w[0] >= w[1] + 1, w[2] + w[3] == 1, cp.norm1(w[4:7]) <= 0.5]


@named
@pytest.mark.parametrize(
    "prior",
    [P.Flat(), P.Box(-0.5, np.inf), P.Laplace(0.1) * P.Constrained(linear_limits)],
    ids=repr,
)
@pytest.mark.parametrize("per_state", [False, True])
def test_the_interior_point_route_agrees_with_cvxpy(method, prior, per_state, monkeypatch):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(12), 40, 25, noise=0.1)
    problem = problem.replace(features=None) if per_state else problem
    posterior = cb.methods.METHODS[method]() * prior
    whole = cb.fit(problem, posterior, optimiser="convex")
    monkeypatch.setattr(switches, "SMALL_PROGRAM", 0)
    fast = cb.fit(problem, posterior)
    assert fast.route == "interior-point"
    assert fast.objective == pytest.approx(whole.objective, rel=2e-6)
    assert fast.gap <= 1e-6 * abs(fast.objective)


@pytest.mark.parametrize("squared", [False, True])
def test_the_interior_point_keeps_to_curved_limits_that_bind(squared, monkeypatch):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(), 30, 20, noise=0.1)
    free = cb.fit(problem, "max-margin").weights
    radii = 0.7 * np.linalg.norm(free), 0.2 * np.linalg.norm(free[:3])

    def limits(w):
        whole = cp.sum_squares(w) <= radii[0] ** 2 if squared else cp.norm(w) <= radii[0]
        return [whole, cp.norm(w[:3]) <= radii[1], w[4] == w[5]]

    whole = cb.fit(problem, "max-margin", prior=P.Constrained(limits))
    monkeypatch.setattr(switches, "SMALL_PROGRAM", 0)
    fast = cb.fit(problem, "max-margin", prior=P.Constrained(limits))
    assert (fast.route, whole.route) == ("interior-point", "cvxpy")
    assert fast.objective == pytest.approx(whole.objective, rel=2e-6)
    lengths = np.linalg.norm(fast.weights), np.linalg.norm(fast.weights[:3])
    assert lengths == pytest.approx(radii, rel=1e-4)


@pytest.mark.parametrize(
    ("method", "noise", "count", "horizon", "published"),
    [
        ("ng-russell", 0, 10, 10, 0.016),
        ("max-margin", 0, 10, 10, 0.011),
        ("max-margin", 0, 200, 10, 0.001),
        ("ng-russell", 0.2, 10, 10, 0.023),
        ("max-margin", 0.2, 10, 100, 0.080),
    ],
)
def test_mean_regret_on_the_gridworld_is_near_the_prototypes(
    method, noise, count, horizon, published
):
    regrets = []
    for seed in range(8):
        problem = cb.worlds.demonstrate(
            cb.worlds.gridworld(rng=seed), count, horizon, noise=noise, rng=seed
        )
        truth = SolvedReward(problem.mdp, pair_reward(problem.mdp, problem.reward))
        regrets.append(truth.regret(cb.fit(problem, method).policy))
    # Acting at random has regret 1. The band does not widen with the spread of these fits.
    assert np.mean(regrets) <= 2 * published + 0.005


def test_ng_russell_as_printed_is_flagged_on_short_trajectories():
    """Its regret there depends on how ties break, so the flag is what can be tested."""
    for seed in range(4):
        world = cb.worlds.gridworld(rng=seed)
        problem = cb.worlds.demonstrate(world, 200, 3, noise=0.3, rng=seed)
        assert cb.fit(problem, "ng-russell-paper").degenerate


def value_gap_written_directly(problem, constrain):
    """max V^E - α·V over V >= R + γTV, in dense cvxpy. Returns the optimum."""
    weights = cp.Variable(len(problem.features))
    goal, constraints = programs.value_gap(problem, weights)
    return next(programs.maximum(goal, constraints + constrain(weights)))


@pytest.mark.parametrize("seed", range(4))
def test_feasibility_cuts_at_discount_1_reach_the_optimum_of_the_whole_program(seed):
    problem = random_problem(seed, discount=1, terminal=1, count=5, horizon=3)
    low, high = np.array([-1, -2, -2]), np.array([3, 2, 2])  # many of these let a loop gain
    expected = value_gap_written_directly(problem, lambda w: [w >= low, w <= high])
    fit = cb.fit(problem, L.ValueGap() * P.Box(low, high), optimiser="regions")
    assert fit.objective == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("optimiser", ["convex", "regions"])
@pytest.mark.parametrize("seed", range(3))
def test_the_dual_bound_respects_a_constrained_prior(seed, optimiser):
    def constrain(w):
        return [cp.norm(w) <= 1, w[0] >= w[1] + 0.5]

    problem = random_problem(seed)
    expected = value_gap_written_directly(problem, constrain)
    fit = cb.fit(problem, L.ValueGap() * P.Constrained(constrain), optimiser=optimiser)
    assert fit.objective == pytest.approx(expected, abs=1e-5)
    assert expected - 1e-6 <= fit.objective + fit.gap <= expected + 1e-5


@named
@pytest.mark.parametrize("successors", [3, 40])
def test_dense_factors_of_an_interlinked_model_agree_with_cvxpy(method, successors, monkeypatch):
    problem = cb.worlds.demonstrate(cb.worlds.random_model(100, 2, successors), 30, 20, noise=0.1)
    monkeypatch.setattr(switches, "SMALL_PROGRAM", 0)
    fast, whole = cb.fit(problem, method), cb.fit(problem, method, optimiser="convex")
    assert fast.route == "interior-point"
    assert fast.objective == pytest.approx(whole.objective, rel=2e-6)


@pytest.mark.parametrize("prior", [P.Simplex(), P.Simplex(True), P.Ball()], ids=repr)
def test_a_prior_too_tight_for_the_lead_is_refused_before_the_program(prior, monkeypatch):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(), 20, 10)
    faint = problem.replace(features=feature_array(problem) / 1000)
    monkeypatch.setattr("cvxbirl.fitting.convex._maximum", None)
    with pytest.raises(cb.UnexplainedError, match="Widen"):
        cb.fit(faint, "max-margin", prior=prior)


def corridor(feature):
    moves = np.zeros((10, 2, 10))
    for state in range(10):
        moves[state, 0, max(state - 1, 0)] = moves[state, 1, min(state + 1, 9)] = 1
    return cb.Problem(cb.MDP(moves, 0.95), [[(state, 1) for state in range(6)]], feature[:, None])


@named
def test_the_corridor_gets_a_positive_weight(method):
    fit = cb.fit(corridor(np.arange(10) / 9), method)
    assert fit.weights[0] > 0.1 and not fit.degenerate


@named
def test_features_that_cannot_explain_the_data_are_refused(method):
    with pytest.raises(cb.UnexplainedError, match="cannot explain"):
        cb.fit(corridor(np.ones(10)), method)
    with pytest.raises(cb.UnexplainedError, match="prior allows"):
        cb.fit(corridor(np.arange(10) / 9), cb.methods.METHODS[method]() * P.Box(-1, 0))


@pytest.mark.parametrize("optimiser", ["convex", "regions"])
def test_the_printed_programs_say_when_they_explain_nothing(optimiser):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(), 50, 5)
    assert cb.fit(problem, L.ValueGap() * P.Box(-1, 1), optimiser=optimiser).degenerate
    with pytest.raises(cb.InputError, match="Box or Simplex"):
        cb.fit(problem, L.ValueGap() * P.Flat(), optimiser=optimiser)


@named
def test_units_and_numbering_do_not_change_the_reward(method):
    problem = random_problem(5, states=8)
    mdp, features, rng = problem.mdp, feature_array(problem), np.random.default_rng(0)
    reward = cb.fit(problem, method).reward
    for scale in (1e-8, 1e8, [1e-8, 1, 1e8]):
        np.testing.assert_allclose(
            cb.fit(problem.replace(features=features * scale), method).reward, reward, atol=1e-6
        )
    states, actions = rng.permutation(8), rng.permutation(3)
    renumbered = cb.Problem(
        cb.MDP(dense(mdp)[np.ix_(states, actions, states)], 0.9),
        [
            [(states.argsort()[s], actions.argsort()[a]) for s, a in steps]
            for steps in problem.demos
        ],
        features[np.ix_(states, actions)],
    )
    np.testing.assert_allclose(
        cb.fit(renumbered, method).reward, reward[np.ix_(states, actions)], atol=1e-6
    )


@pytest.mark.parametrize("method", ["ng-russell", "mmp-paper"])
def test_a_solver_that_claims_optimality_too_soon_is_caught(method, monkeypatch):
    problem = random_problem(0)
    right = cb.fit(problem, method, solver="clarabel")
    monkeypatch.setitem(solvers._OPTIONS, "SCS", {"eps_abs": 0.1, "eps_rel": 0.1, "max_iters": 5})
    with pytest.raises(cb.SolverError):
        cb.fit(problem, method, solver="SCS")
    monkeypatch.setattr("cvxbirl.optimise.polyhedral.SIMPLEX_FIRST", ("SCS", "CLARABEL"))
    assert cb.fit(problem, method).objective == pytest.approx(right.objective)
    with pytest.raises(cb.InputError, match="not installed"):
        cb.fit(problem, method, solver="abacus")


@needs_data
def test_the_bus_data_gives_the_prototypes_weights():
    problem = cb.load(DATA / "bus_engines" / "group_4")
    fit = cb.fit(problem, "ng-russell")
    np.testing.assert_allclose(fit.weights, [4.74, 1.67], atol=5e-3)
    assert fit.policy[:, 1].argmax() == 59
    assert cb.certify(problem.mdp, fit.reward, fit.policy).verdict == "optimal"
    assert not cb.fit(problem, "max-margin").policy[:, 1].any()


@needs_data
@named
def test_the_mouse_labyrinth_fits(method):
    fit = cb.fit(cb.load(DATA / "mouse_labyrinth"), method)
    assert fit.weights.shape == (127,) and not fit.degenerate


@named
@pytest.mark.parametrize("shift", [100, -1e6])
def test_where_nothing_ends_a_shifted_feature_keeps_its_weight(method, shift):
    problem = random_problem(5, states=8)
    shifted = problem.replace(features=feature_array(problem) + np.array([shift, 0, 2 * shift]))
    expected = cb.fit(problem, method).weights
    np.testing.assert_allclose(cb.fit(shifted, method).weights, expected, atol=1e-5)


@named
def test_a_date_beside_a_constant_fits_as_the_day_does(method):
    moves, fits = np.zeros((3, 2, 3)), []
    moves[:2, :, 2] = 1
    demos = cb.Demonstrations([[(0, 1)], [(0, 0)], [(1, 1)], [(1, 0)]], weights=[2, 8, 8, 2])
    for origin in (0, 20220701):
        features = np.zeros((3, 2, 2))
        features[:2, 1] = [1, origin], [1, origin + 1]
        fits.append(cb.fit(cb.Problem(cb.MDP(moves, 1, terminal=[2]), demos, features), method))
    np.testing.assert_allclose(fits[1].reward, fits[0].reward, atol=1e-5)


@pytest.mark.parametrize("method", ["ng-russell", "max-margin", "mwal", "mmp-paper"])
def test_a_trajectory_of_weight_n_counts_as_n_copies(method):
    problem, copies = random_problem(1, count=4, horizon=5), [3, 1, 1, 7]
    trips = list(problem.demos)
    weighted = problem.replace(demos=cb.Demonstrations(trips, weights=copies))
    repeated = problem.replace(demos=[trip for trip, n in zip(trips, copies) for _ in range(n)])
    assert cb.fit(weighted, method).objective == pytest.approx(cb.fit(repeated, method).objective)


@pytest.mark.parametrize("seed", range(3))
def test_weights_do_not_drift_along_a_collinear_direction(seed):
    plain = random_problem(seed, discount=0.9999)
    features = feature_array(plain)
    problem = plain.replace(features=np.dstack([features, features[..., 0] + features[..., 2]]))
    ordered = P.Constrained(lambda w: [w[0] >= w[1]])  # which the spare direction can always meet
    fit = cb.fit(problem, cb.methods.ng_russell() * ordered)
    assert fit.objective == pytest.approx(cb.fit(plain, "ng-russell").objective, rel=2e-6)
    assert np.abs(fit.weights).max() < 1000 * np.abs(fit.reward).max()


@named
def test_more_features_than_pairs_fit_as_a_weight_for_each_pair_does(method):
    problem = random_problem(0, features=2000)
    by_pair = cb.fit(problem.replace(features="pairs"), method)
    np.testing.assert_allclose(cb.fit(problem, method).reward, by_pair.reward, atol=1e-4)


@named
def test_a_state_that_restarts_anywhere_gives_cvxpys_answer(method):
    world = cb.worlds.gridworld(20)
    moves = dense(world.mdp)
    moves[0] = 1 / 400
    problem = cb.worlds.demonstrate(world.replace(mdp=cb.MDP(moves, 0.95)), 30, 20, noise=0.1)
    fast, whole = cb.fit(problem, method), cb.fit(problem, method, optimiser="convex")
    assert (fast.route, whole.route) == ("interior-point", "cvxpy")
    assert fast.objective == pytest.approx(whole.objective, rel=2e-6)


@pytest.mark.parametrize("method", ["ng-russell", "mwal"])
def test_too_many_goals_are_refused_before_the_model_is_copied(method, monkeypatch):
    problem = cb.worlds.demonstrate(cb.worlds.road_network(60, 3), 20)
    monkeypatch.setattr("cvxbirl.likelihoods.convex_form.MAX_PROGRAM", 300)
    with pytest.raises(cb.InputError, match="3 goals"):
        cb.fit(problem, method)
    assert "stacked" not in vars(problem)


def test_mwal_is_not_paid_for_the_tail_of_cut_trajectories():
    world = cb.worlds.gridworld()
    fit = cb.fit(cb.worlds.demonstrate(world, 500, 20), "mwal")
    assert SolvedReward(world.mdp, pair_reward(world.mdp, world.reward)).regret(fit.policy) < 0.01


@pytest.mark.parametrize("optimiser", ["convex", "regions"])
def test_mwal_may_linger_in_a_loop_that_it_seldom_enters(optimiser):
    """From state 0, end or go to state 1. The game pays for staying in 1, but not for going."""
    moves = np.zeros((3, 2, 3))
    moves[0, 0, 2] = moves[0, 1, 1] = moves[1, 0, 2] = moves[1, 1, 1] = 1
    features = np.array([[[0, 2], [-9, -9]], [[0, 0], [1, -1]], [[0, 0], [0, 0]]])
    mdp = cb.MDP(moves, 1, initial=[1, 0, 0], terminal=[2])
    fit = cb.fit(cb.Problem(mdp, [[(0, 1), (1, 0)]], features), "mwal", optimiser=optimiser)
    assert fit.objective == pytest.approx(10, abs=1e-5)
    own = np.tensordot(cb.occupancy(mdp, fit.policy), features, 2)
    np.testing.assert_allclose(own, [1, 1], atol=1e-5)


@pytest.mark.parametrize("optimiser", ["convex", "regions"])
def test_a_wide_box_does_not_loosen_the_gap_of_a_fit_with_a_margin(optimiser):
    problem, likelihood = random_problem(3, count=3, horizon=40), L.ValueGap(2, margin=0.5)
    free = cb.fit(problem, likelihood * P.Flat())
    boxed = cb.fit(problem, likelihood * P.Box(-1e5, 1e5), optimiser=optimiser)
    assert boxed.objective == pytest.approx(free.objective, abs=1e-6) and boxed.gap < 1e-6


@pytest.mark.parametrize("seed", [1, 5])
def test_a_drawn_game_is_not_won_by_a_loop_that_is_seldom_entered(seed):
    world = cb.worlds.road_network(rng=seed)
    problem = cb.worlds.demonstrate(world, 14, 100, noise=0.1, rng=seed)
    assert cb.compare(problem, ["apprenticeship"]).regret["apprenticeship"] < 1.5  # random is 1
