"""`mmp` and `apprenticeship`, against their programs written directly in dense cvxpy."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from oracles import dense, feature_array, random_problem
from programs import chain_solve, slack_of

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.agents.optimal import Optimal
from cvxbirl.agents.shortest_routes import ShortestRoutes
from cvxbirl.fitting.parsing import build_method
from cvxbirl.likelihoods import convex_form, margin_planning

ROADS = cb.worlds.demonstrate(cb.worlds.road_network(40, 3), 8, 200, "soft")


def off(problem):
    """For each trajectory, 1 on the pairs that it does not take."""
    losses = np.ones((len(problem.demos), *problem.mdp.shape))
    losses[problem.demos.trajectory, problem.demos.state, problem.demos.action] = 0
    return losses


def direct_mmp(problem, losses, penalty, goals=None, tail=0):
    """The least of λ|w|²/2 + mean(V(start) - return) with δ >= loss, and its weights."""
    mdp, demos, features = problem.mdp, problem.demos, feature_array(problem)
    weights = cp.Variable(features.shape[2])
    gaps, constraints = [], []
    for steps, loss, goal in zip(demos, losses, demos.goals if goals is None else goals):
        values, slack, ends = slack_of(problem, weights)
        is_open = mdp.available.copy()
        if goal >= 0:
            is_open &= ~dense(mdp)[..., np.setdiff1d(mdp.terminal, goal)].any(axis=2)
            is_open[goal] = False
            ends = [values[goal] == 0]
        constraints += [slack[is_open] >= loss[is_open], *ends]
        earned = mdp.discount ** np.arange(len(steps)) @ features[tuple(steps.T)]
        gaps.append(values[steps[0, 0]] - earned @ weights)
    mean = cp.hstack(gaps) @ demos.weights / demos.weights.sum() - cp.sum(
        cp.multiply(tail, weights)
    )
    program = cp.Problem(cp.Minimize(penalty / 2 * cp.sum_squares(weights) + mean), constraints)
    return program.solve("CLARABEL"), weights.value


def agree(fit, direct):
    assert -fit.objective == pytest.approx(direct[0], rel=1e-5, abs=1e-5)
    assert fit.weights == pytest.approx(direct[1], abs=0.03)


@pytest.fixture(params=["one program", "plans", "plans in batches", "routes"])
def optimiser(request, monkeypatch):
    monkeypatch.setattr(switches, "SMALL_PROGRAM", 0 if request.param == "routes" else 10**6)
    if request.param == "plans in batches":
        monkeypatch.setattr(switches, "PLANNED_TOGETHER", 600)
    return "convex" if request.param == "one program" else "regions"


def test_mmp_on_trips_with_goals_is_the_published_program(optimiser):
    fit = cb.fit(ROADS, cb.methods.mmp(penalty=0.1), optimiser=optimiser)
    agree(fit, direct_mmp(ROADS, off(ROADS), 0.1))


def test_mmp_takes_a_loss_and_a_count_for_each_trajectory(optimiser):
    problem = ROADS.replace(demos=ROADS.demos.replace(weights=np.arange(1.0, 9)))
    losses = off(problem) * np.random.default_rng(0).uniform(0, 2, off(problem).shape)
    fit = cb.fit(problem, cb.methods.mmp(losses, 0.1), optimiser=optimiser)
    agree(fit, direct_mmp(problem, losses, 0.1))


def test_a_trip_that_is_cut_short_is_bound_for_where_it_stops(optimiser):
    problem = ROADS.replace(demos=ROADS.demos.where(ROADS.demos.step < 3))
    stops = [dense(problem.mdp)[tuple(steps[-1])].argmax() for steps in problem.demos]
    assert not problem.mdp.ends[stops].all()
    fit = cb.fit(problem, cb.methods.mmp(penalty=0.1), optimiser=optimiser)
    agree(fit, direct_mmp(problem, off(problem), 0.1, stops))


@pytest.mark.parametrize("route", ["cvxpy", "interior-point"])
@pytest.mark.parametrize("seed", range(3))
def test_copies_that_share_one_reward_give_the_published_program(route, seed, monkeypatch):
    if route == "interior-point":
        monkeypatch.setattr(switches, "SMALL_FEATURES", 0)
    roads = cb.worlds.demonstrate(cb.worlds.road_network(20, 2, rng=seed), 6, 200, "soft")
    shape = (*roads.mdp.shape, roads.mdp.available.size + switches.FEW_WEIGHTS)
    problem = cb.Problem(roads.mdp, roads.demos, np.random.default_rng(seed).normal(size=shape))
    fit = cb.fit(problem, cb.methods.mmp(penalty=0.1))
    assert fit.route == route
    agree(fit, direct_mmp(problem, off(problem), 0.1))


def test_features_too_many_to_copy_are_fitted_by_plans_alone(monkeypatch):
    monkeypatch.setattr(margin_planning, "MAX_ENTRIES", 10)
    fit = cb.fit(ROADS, cb.methods.mmp(penalty=0.1))
    assert fit.route == "cutting-planes"
    agree(fit, direct_mmp(ROADS, off(ROADS), 0.1))
    with pytest.raises(cb.InputError, match=r"entries of features are past the limit.*regions"):
        cb.fit(ROADS, "mmp", optimiser="convex")


@pytest.mark.parametrize("seed", range(12))
def test_rivals_planned_as_one_table_are_those_planned_in_copies(seed, monkeypatch):
    """With unavailable actions, terminal states, and a loss and a count for each trajectory."""
    monkeypatch.setattr(switches, "DISCOUNTED_CELLS", 0)
    generator = np.random.default_rng(seed)
    moves = generator.random((12, 3, 12)) * (generator.random((12, 3, 12)) < 0.15)
    moves[np.arange(12), 1, generator.integers(12, size=12)] += 1
    mdp = cb.MDP(moves, [0, 0.9, 0.999][seed % 3], terminal=range(seed % 4), counts=True)
    demos = cb.sample(mdp, mdp.uniform_policy, 40, 5, rng=seed)
    demos = demos.replace(weights=generator.uniform(1, 3, len(demos)))
    problem = cb.Problem(mdp, demos, generator.normal(size=(12, 3, 4)))
    losses = off(problem) * generator.uniform(0, 2, off(problem).shape)
    form = cb.likelihoods.MarginPlanning(losses).objective(problem)
    assert form.rivals is not form.planned
    for weights in generator.normal(size=(3, 4)):
        visits, loss = form.rivals.best(problem.features, weights)
        expected_visits, expected_loss = form.planned.best(problem.features, weights)
        np.testing.assert_allclose(visits, expected_visits, rtol=1e-6, atol=1e-7)
        assert loss == pytest.approx(expected_loss)


@pytest.mark.parametrize("optimiser", ["convex", "regions"])
def test_a_discounted_trajectory_goes_on_by_the_demonstrated_frequencies(optimiser, monkeypatch):
    monkeypatch.setattr(switches, "DISCOUNTED_CELLS", 0)
    problem = random_problem(3, count=6, horizon=4)
    mdp, demos = problem.mdp, problem.demos
    counts = problem.counts + ~problem.counts.any(axis=1, keepdims=True) * mdp.available
    policy = counts / counts.sum(axis=1, keepdims=True)
    totals = chain_solve(mdp, policy, np.einsum("sa,sak->sk", policy, feature_array(problem)))
    tail = mdp.discount**4 * totals[demos.next_state[demos.step == 3]].mean(axis=0)
    fit = cb.fit(problem, cb.methods.mmp(2, 0.1), optimiser=optimiser)
    agree(fit, direct_mmp(problem, 2 * off(problem), 0.1, tail=tail))


def test_every_form_of_a_loss_gives_the_same_likelihood():
    def own(steps):
        loss = np.ones(ROADS.mdp.shape)
        loss[tuple(steps.T)] = 0
        return loss

    tables = off(ROADS)
    forms = [np.ones(ROADS.mdp.shape), own, tables, tables.tolist(), [*map(sp.csr_array, tables)]]
    weights = np.array([1.0, 2, 1, 3])
    expected = cb.likelihoods.MarginPlanning().objective(ROADS).oracle(weights)[0]
    for loss in forms:
        found = cb.likelihoods.MarginPlanning(loss).objective(ROADS).oracle(weights)[0]
        assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": -1}, "zero or a positive"),
        ({"loss": "hamming"}, "zero or a positive"),
        ({"penalty": -1}, "penalty"),
        ({"loss": [1, 2]}, "shape"),
        ({"loss": off(ROADS)[:3]}, "3 arrays for 8 trajectories"),
        ({"loss": -off(ROADS)}, 'trajectory "0" is -1.0 at state'),
        ({"loss": lambda steps: 1}, "shape"),
    ],
)
def test_mmp_refuses_a_bad_argument(arguments, message):
    with pytest.raises(cb.InputError, match=message):
        cb.fit(ROADS, cb.methods.mmp(**arguments))


def test_mmp_asks_no_margin_of_a_twin_or_a_free_loop():
    """From state 0: leave by either of two twins, leave by a rival, or wait for nothing."""
    moves = np.zeros((2, 4, 2))
    moves[0, [0, 1, 2, 3], [1, 1, 1, 0]] = 1
    features = np.zeros((2, 4, 1))
    features[0, :2] = 1
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[1]), [[(0, 0)]], features)
    assert cb.fit(problem, "mmp").weights == pytest.approx([1], abs=1e-4)


def test_mmp_explains_a_known_policy():
    world = cb.worlds.gridworld(size=4)
    fit = cb.fit(world.replace(policy=cb.plan(world.mdp, world.reward).policy), "mmp")
    assert cb.certify(world.mdp, world.reward, fit.policy).regret_upper < 1e-6


def test_mmp_needs_no_copies_where_the_other_convex_methods_are_refused(monkeypatch):
    monkeypatch.setattr(convex_form, "MAX_PROGRAM", 0)
    monkeypatch.setattr(switches, "FINITE_VALUE_TRANSITIONS", 0)
    monkeypatch.setattr(switches, "IDENTIFIED_TRANSITIONS", 0)
    problem = cb.worlds.demonstrate(cb.worlds.road_network(), 80, 500)
    with pytest.raises(cb.InputError, match="Use mmp"):
        cb.fit(problem, "max-margin")
    weights, truth = cb.fit(problem, "mmp").weights, np.array([1.5, 1, 0.7, 3])
    assert weights @ truth > 0.95 * np.linalg.norm(weights) * np.linalg.norm(truth)
    assert "stacked" not in vars(problem)


@pytest.mark.parametrize("weights", [[1.5, 1, 0.7, 3], [0, 1, 0, 0]], ids=["distinct", "tied"])
def test_shortest_routes_behave_as_the_planner_does(weights, monkeypatch):
    monkeypatch.setattr(switches, "SMALL_MODEL", 0)
    case = ROADS.mdp, ROADS.features.reward(np.array(weights, float)), [-1, *ROADS.mdp.terminal]
    for quick, planned in zip(ShortestRoutes().bound_for(*case), Optimal().bound_for(*case)):
        for name, value in vars(planned).items():
            np.testing.assert_allclose(getattr(quick, name), value, atol=1e-12)


@pytest.mark.parametrize("optimiser", ["convex", "regions"])
@pytest.mark.parametrize("seed", range(3))
def test_apprenticeship_finds_the_nearest_feature_expectations(seed, optimiser):
    problem = random_problem(seed, terminal=seed % 2)
    mdp, features = problem.mdp, feature_array(problem)

    def expectations(policy):
        visits = chain_solve(mdp, policy, problem.start, transpose=True)
        return np.einsum("s,sa,sak->k", visits, policy, features)

    counts = problem.counts + ~problem.counts.any(axis=1, keepdims=True) * mdp.available
    expert = expectations(counts / counts.sum(axis=1, keepdims=True).clip(1))
    flows = cp.Variable(mdp.available.size, nonneg=True)
    leaving = np.eye(mdp.n_states)[:, None] - mdp.discount * dense(mdp)
    balance = flows @ (leaving * mdp.available[..., None]).reshape(flows.size, -1)
    distance = cp.norm(flows @ features.reshape(flows.size, -1) - expert)
    nearest = cp.Problem(cp.Minimize(distance), [balance[~mdp.ends] == problem.start[~mdp.ends]])
    fit = cb.fit(problem, "apprenticeship", optimiser=optimiser)
    assert -fit.objective == pytest.approx(nearest.solve("CLARABEL"), abs=1e-5)
    assert np.linalg.norm(expectations(fit.policy) - expert) <= nearest.value + 1e-5


def test_the_ball_is_euclidean():
    problem = random_problem(0, count=200)
    free = cb.fit(problem, "causal-maxent", prior=cb.priors.Flat()).weights
    small = problem.replace(features=feature_array(problem) * np.linalg.norm(free) / 5)
    fit = cb.fit(small, build_method("causal-maxent", "ball * flat"))
    assert np.linalg.norm(fit.weights) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("method", ["mmp", "apprenticeship"])
def test_a_stored_fit_forecasts_the_same(method, tmp_path):
    fit = cb.fit(ROADS, method)
    fit.save(tmp_path / "fit.json")
    for copy in (cb.load_fit(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(copy.forecast().flows, fit.forecast().flows)
        assert str(copy) == str(fit)


@pytest.mark.parametrize("method", ["mmp", "apprenticeship", "mwal"])
def test_the_expert_is_not_taken_to_pay_9999_where_it_was_not_seen(method):
    """State 1 is reached but never seen to act. Its last action is the costly one."""
    moves = np.zeros((2, 3, 2))
    moves[:, 0] = 0.5
    moves[:, 1] = [0.2, 0.8]
    features = np.array([[-1.0, -2, 0], [-2, -1, -9999]])[..., None]
    plain = cb.Problem(cb.MDP(moves.copy(), 0.9), [[(0, 0), (0, 0), (1, None)]], features)
    moves[1, 2, 0] = 1
    costly = cb.Problem(cb.MDP(moves, 0.9), plain.demos, features)
    one, other = cb.fit(plain, method), cb.fit(costly, method)
    assert other.objective == pytest.approx(one.objective, abs=1e-4)
    assert other.forecast().flows[1, 2] < 1e-3
    totals = [p.features.totals(f.forecast().flows) for p, f in ((plain, one), (costly, other))]
    assert totals[1] == pytest.approx(totals[0], abs=1e-3)


@pytest.mark.parametrize("kind", ["no goals", "a gap", "a horizon", "one trip"])
def test_routes_and_plans_agree_on_the_likelihood_and_its_domain(kind, monkeypatch):
    demos = ROADS.demos
    problem = {
        "no goals": lambda: ROADS.replace(demos=demos.replace(goals=np.full(len(demos), -1))),
        "a gap": lambda: ROADS.replace(demos=demos.where(demos.step != 1)),
        "a horizon": lambda: ROADS.replace(demos=demos.where(demos.step < 4)).with_horizon(9),
        "one trip": lambda: ROADS.replace(demos=demos.select([0])),
    }[kind]()
    found = []
    for size in (0, 10**9):
        monkeypatch.setattr(switches, "SMALL_PROGRAM", size)
        oracle = cb.likelihoods.MarginPlanning().objective(problem).oracle
        for weights in np.random.default_rng(0).normal(0.7, 0.6, (12, 4)):
            try:
                found.append(oracle(weights)[0])
            except cb.UnboundedError as outside:
                assert outside.cut(weights) > 0
                found.append(-np.inf)
    assert found[:12] == pytest.approx(found[12:])
    assert np.isfinite(found).any()
