"""The default prior and what a fit says is undetermined."""

import numpy as np
import pytest
from oracles import DATA, feature_array, needs_data, random_problem

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.fitting.methods import resolve
from cvxbirl.fitting.parsing import parse_prior

L, P = cb.likelihoods, cb.priors
PROBABILISTIC = ["causal-maxent", "boltzmann", "maxent"]
CHANCE = -np.log(4)


def one_choice(counts, features, names=None):
    """One decision among len(counts) actions, each with its row of features."""
    mdp = cb.MDP([[[0, 1]] * len(counts)] * 2, 1, terminal=[1])
    demos = cb.Demonstrations([[(0, action)] for action in range(len(counts))], weights=counts)
    return cb.Problem(mdp, demos, np.array([features, features], float), names)


NEVER_C = one_choice([60, 20, 0], [[0, 0], [1, 0], [0, 1]], ["b", "c"])


@pytest.mark.parametrize(
    ("per_state", "count", "expert", "noise", "published"),
    [
        (False, 3, "optimal", 0.1, -0.99),
        (False, 10, "soft", 0, -1.03),
        (True, 10, "optimal", 0.1, -0.52),
    ],
)
def test_thin_data_forecast_as_well_as_the_tuned_prototype(
    per_state, count, expert, noise, published
):
    scores = []
    for seed in range(5):
        world = cb.worlds.gridworld(rng=seed)
        problem = cb.worlds.demonstrate(world, count, 20, expert, noise, rng=seed)
        held_out = cb.worlds.demonstrate(world, 200, 20, expert, noise, rng=99).demos
        fit = cb.fit(
            problem.replace(features=None) if per_state else problem, "causal-maxent", restarts=0
        )
        scores.append(fit.score(held_out))
        assert "RewardNorm" in str(fit)
    assert min(scores) > CHANCE and np.mean(scores) > published - 0.02


def test_many_weights_that_each_pass_the_test_still_forecast_better_than_chance():
    world = cb.worlds.random_model(60, rng=1)
    problem = cb.worlds.demonstrate(world, 15, 15, "soft", rng=1).replace(features=None)
    held_out = cb.worlds.demonstrate(world, 500, 15, "soft", rng=99).demos
    default, flat = (
        cb.fit(problem, "causal-maxent", prior=p, restarts=0) for p in (None, P.Flat())
    )
    assert not flat.undetermined and flat.score(held_out) < CHANCE < default.score(held_out)


@pytest.mark.parametrize("method", [*PROBABILISTIC, "policy-matching"])
def test_plentiful_data_give_maximum_likelihood(method):
    problem = random_problem(0)
    fit = cb.fit(problem, method)
    assert (fit.prior, fit.undetermined) == ("Flat()", ())
    np.testing.assert_allclose(fit.weights, cb.fit(problem, method, prior=P.Flat()).weights, 1e-4)


@pytest.mark.parametrize("method", [*PROBABILISTIC, "policy-matching"])
@pytest.mark.parametrize(
    "prior", [None, P.Flat(), P.Gaussian(1), P.Flat() * P.Box(-3, 3)], ids=repr
)
def test_an_action_never_chosen_is_named_under_any_prior(method, prior):
    fit = cb.fit(NEVER_C, method, prior=prior, restarts=0)
    assert fit.undetermined == ("c",) and "Undetermined" in str(fit) and '"c"' in str(fit)


@pytest.mark.parametrize("errors", ["auto", "scores", "hessian", "clustered"])
def test_a_weight_with_no_finite_estimate_has_no_error_under_a_flat_prior(errors):
    fit = cb.fit(NEVER_C, "causal-maxent", prior=P.Flat(), errors=errors)
    assert fit.weights[0] == pytest.approx(np.log(20 / 60))
    assert fit.standard_errors[0] == pytest.approx(np.sqrt(1 / 20 + 1 / 60), rel=0.01)
    assert np.isnan(fit.standard_errors[1]) and 'No standard error for "c"' in str(fit)


def test_a_shift_that_is_unidentified_does_not_spread_the_blame():
    problem = one_choice([30, 20, 10, 0], np.eye(4), list("abcd"))
    assert cb.fit(problem, "causal-maxent").undetermined == ("d",)


def test_the_settled_prior_is_a_fixed_point_of_the_evidence_and_reads_back():
    """MacKay's fixed point in closed form, for a logit of one weight that the data never bound."""
    fit = cb.fit(one_choice([0, 2], [[0], [1]]), "causal-maxent")
    again = cb.fit(fit.problem, "causal-maxent", prior=parse_prior(fit.prior))
    assert again.weights == pytest.approx(fit.weights) and not fit.scale_known
    weight, chance = fit.provenance["auto_weight"], fit.policy[0, 1]
    fisher, precision = 2 * chance * (1 - chance), weight  # the mean of R² is w²/2
    assert weight == pytest.approx(fisher / (fisher + precision) / fit.weights[0] ** 2, rel=0.3)


def test_a_given_prior_replaces_or_multiplies_the_methods_own():
    problem = random_problem(0)

    def prior(method, given):
        return repr(resolve(method, given)[1].prior)

    box, fixed = P.Box(0, 1), P.Fixed({"0": 0.5})
    assert prior("boltzmann", P.Gaussian(1)) == repr(P.Gaussian(1))
    assert prior("boltzmann", box) == repr(P.Auto() * box)
    assert prior("mwal", box) == repr(box)
    assert prior("mwal", fixed) == repr(P.Simplex() * fixed)
    assert prior(L.CausalMaxEnt(), None) == "Auto()"
    for method in cb.methods.DEFAULT:
        assert cb.fit(problem, method, prior=fixed).weights[0] == pytest.approx(0.5)


def test_a_start_saves_work_and_changes_no_answer():
    problem = random_problem(0)
    cold = cb.fit(problem, "causal-maxent", restarts=0)
    warm = cb.fit(problem, "causal-maxent", restarts=0, start=cold.table()["weight"])
    assert warm.iterations == 1 < cold.iterations
    np.testing.assert_allclose(warm.weights, cold.weights, atol=1e-6)
    with pytest.raises(cb.InputError, match="each of the 3 features"):
        cb.fit(problem, "causal-maxent", start=[1, 2])


@pytest.mark.parametrize("method", PROBABILISTIC)
@pytest.mark.parametrize("prior", [None, P.Box([-np.inf, 0], np.inf)], ids=repr)
def test_a_date_beside_a_constant_has_the_slope_of_the_logit(method, prior):
    moves, features = np.zeros((3, 2, 3)), np.zeros((3, 2, 2))
    moves[:2, :, 2], features[:2, 1] = 1, [[1, 20220701], [1, 20220702]]
    demos = cb.Demonstrations([[(0, 1)], [(0, 0)], [(1, 1)], [(1, 0)]], weights=[4, 16, 16, 4])
    fit = cb.fit(
        cb.Problem(cb.MDP(moves, 1, terminal=[2]), demos, features), method, prior=prior, restarts=0
    )
    assert fit.weights[1] == pytest.approx(2 * np.log(4), abs=1e-3) and not fit.unidentified.size
    assert fit.standard_errors[1] == pytest.approx(np.sqrt(2 / 4 + 2 / 16), rel=1e-3)


def test_shaping_is_unidentified_only_where_the_likelihood_ignores_it():
    problem = random_problem(0, features=1, gaps=False)
    mdp, potential = problem.mdp, np.arange(5.0)
    shaping = mdp.expected(potential) - potential[:, None]
    problem = problem.replace(features=np.dstack([feature_array(problem), shaping]))
    assert cb.fit(problem, "causal-maxent").unidentified.tolist() == [[0, 1]]
    assert not cb.fit(problem, "maxent").unidentified.size


@pytest.mark.parametrize("method", sorted(set(cb.methods.DEFAULT) - {"mwal"}))
@pytest.mark.parametrize("count", [1, 30])
def test_rescaling_or_shifting_a_feature_changes_no_default_forecast(method, count):
    problem = random_problem(4, features=4, count=count, horizon=6)
    changed = feature_array(problem) * [1e-4, 1, 1e4, 1] + [0, 100, 0, 1e6]
    fits = [
        cb.fit(each, method, restarts=0) for each in (problem, problem.replace(features=changed))
    ]
    # Where best actions tie, an optimal policy follows the rounding, so compare the advantages.
    q = [fit.setting().behaviour().q for fit in fits]
    np.testing.assert_allclose(*(each - each.max(axis=1, keepdims=True) for each in q), atol=5e-3)


@pytest.mark.parametrize("method", cb.methods.DEFAULT)
def test_a_weighted_trajectory_is_so_many_copies(method):
    problem, copies = random_problem(1, count=6), [3, 1, 2, 1, 1, 4]
    trajectories = problem.demos.trajectories
    repeated = [steps for steps, n in zip(trajectories, copies) for _ in range(n)]
    one, other = (
        cb.fit(problem.replace(demos=demos), method, errors="clustered", restarts=0)
        for demos in (cb.Demonstrations(trajectories, weights=copies), cb.Demonstrations(repeated))
    )
    np.testing.assert_allclose(one.table(), other.table(), atol=1e-5)
    assert one.score(one.problem) == pytest.approx(other.score(other.problem), abs=1e-5)


def test_ties_leave_forced_moves_and_twins_aside():
    moves = np.zeros((5, 2, 5))
    moves[:4, :, 4] = 1
    moves[3, 1] = 0  # state 3 is forced, and the actions of state 2 are twins
    features = np.zeros((5, 2, 2))
    features[0, 1, 0] = features[1, 1, 1] = 1
    demos = cb.Demonstrations(
        [[(0, 0)], [(0, 1)], [(1, 0)], [(1, 1)], [(2, 0)], [(3, 0)]],
        weights=[30, 30, 10, 30, 50, 50],
    )
    fit = cb.fit(cb.Problem(cb.MDP(moves, 1, terminal=[4]), demos, features), "causal-maxent")
    assert fit.ties == pytest.approx(0.6) and fit.degenerate and "60%" in str(fit)


@pytest.mark.parametrize("method", ["causal-maxent", "boltzmann"])
@pytest.mark.parametrize("count", [5, 400])
def test_products_alone_reach_the_same_decision(method, count, monkeypatch):
    problem = cb.worlds.demonstrate(cb.worlds.gridworld(7), count, 10, noise=0.5).replace(
        features=None
    )
    dense = cb.fit(problem, method, restarts=0)
    monkeypatch.setattr(switches, "FEW_WEIGHTS", 0)
    monkeypatch.setattr(switches, "MAX_DENSE_CELLS", 0)
    free = cb.fit(problem, method, restarts=0)
    assert (dense.prior == "Flat()") == (free.prior == "Flat()") == (count == 400)
    assert bool(free.undetermined) == bool(dense.undetermined)
    assert free.score(problem) == pytest.approx(
        dense.score(problem), abs=0.1 if count == 5 else 1e-4
    )
    np.testing.assert_allclose(free.unidentified, dense.unidentified, atol=1e-6)


def test_a_maximum_at_the_edge_of_finite_values_is_reached():
    """The likelihood is 5 log P(loop), whose least upper bound is 0, and no weights reach it."""
    moves, features = np.zeros((3, 2, 3)), np.zeros((3, 2, 2))
    moves[0, 0, 0] = moves[1, 0, 1] = moves[:2, 1, 2] = 1
    features[:2, 0] = [[-1, 0], [1, -1]]
    problem = cb.Problem(cb.MDP(moves, 1, terminal=[2]), [[(0, 0)] * 5], features)
    assert cb.fit(problem, "causal-maxent", prior=P.Flat()).objective == pytest.approx(0, abs=1e-4)
    # State 1's loop needs w₁ > w₀, and state 0's w₀ > 0, so the mode is at (0, 0).
    fit = cb.fit(problem, "causal-maxent", prior=P.Gaussian(1, mean=[0, -1]))
    assert fit.objective == pytest.approx(-0.5, abs=1e-4)


@needs_data
def test_the_mice_need_no_prior_and_none_of_their_choices_tie():
    mice = cb.load(DATA / "mouse_labyrinth")
    assert cb.fit(mice, "causal-maxent").prior == "Flat()"
    assert cb.fit(mice, "ng-russell").ties == 0
