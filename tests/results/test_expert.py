"""What fits, draws and mixtures share: forecasts and doubts, stored models, and pickling."""

import json
import pickle
import re
from graphlib import TopologicalSorter
from pathlib import Path

import numpy as np
import pytest
from oracles import dense, random_mdp, random_problem

import cvxbirl as cb
from cvxbirl import switches
from cvxbirl.model.notes import NoteKind, of_kind
from cvxbirl.results.expert import Trial

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def machines():
    return cb.worlds.demonstrate(cb.worlds.machine_replacement(6), 40, 12, "soft")


@pytest.fixture(scope="module")
def fit(machines):
    return cb.fit(machines, "causal-maxent")


@pytest.fixture(scope="module")
def roads():
    return cb.worlds.demonstrate(cb.worlds.road_network(20, 2), 20, expert="soft")


@pytest.fixture(scope="module")
def coins():
    """Each trajectory is 12 tosses of one of two coins."""
    tosses = [[(0, int(toss < heads)) for toss in range(12)] for heads in range(13)]
    demos = cb.Demonstrations(tosses, weights=[7, 27, 49, 55, 42, 25, 16, 17, 22, 22, 16, 7, 2])
    return cb.Problem(cb.MDP([[[1], [1]]], 0.5), demos, [[[0], [1]]])


@pytest.fixture(scope="module")
def mixture(coins):
    return cb.fit_mixture(coins, starts=1)


def draws_of(problem):
    return cb.sample_posterior(problem, "causal-maxent", 10, 1, workers=1)


def test_draws_share_the_fits_doubts_and_keep_them_when_saved(tmp_path):
    problem = random_problem(2, count=60, gaps=False).replace(features=None)
    fit, draws = cb.fit(problem, "causal-maxent"), draws_of(problem)
    draws.save(tmp_path)
    for each in draws, cb.load_draws(tmp_path):
        for forecast in each.forecast(), each.forecast(weights=fit.weights):
            # A constant can be added to a weight for each state.
            assert forecast.determined and not forecast.welfare_determined
            assert forecast.notes == fit.forecast().notes


@pytest.mark.parametrize("method", ["causal-maxent", "mwal"])
@pytest.mark.parametrize("name", ["machines", "roads"])
def test_a_loaded_fit_forecasts_and_scores_by_itself(name, method, request, tmp_path):
    problem = request.getfixturevalue(name)
    fit = cb.fit(problem, method)
    fit.save(tmp_path / "alone.json")
    loaded = cb.load_fit(tmp_path / "alone.json")
    loaded.save(tmp_path / "again")
    for each in loaded, cb.load_fit(tmp_path / "again"):
        np.testing.assert_allclose(each.forecast().flows, fit.forecast().flows, atol=1e-12)
        doubled = each.forecast(weights=2 * fit.weights).welfare
        assert doubled == pytest.approx(fit.forecast(weights=2 * fit.weights).welfare)
        assert each.score(problem.demos) == pytest.approx(fit.score(problem.demos))
        assert each.provenance == fit.provenance


def test_a_saved_fit_holds_of_the_demonstrations_only_where_they_set_out(machines, fit, tmp_path):
    fit.save(tmp_path)
    kept = cb.load_fit(tmp_path).departures.demos
    starts = machines.demos.state[machines.demos.firsts]
    assert kept.state.tolist() == sorted(set(starts)) and kept.weights.sum() == len(starts)


@pytest.mark.parametrize("method", ["causal-maxent", "mwal"])
def test_large_tables_are_packed_and_load_as_they_were(machines, method, tmp_path, monkeypatch):
    fit = cb.fit(machines, method)
    fit.save(tmp_path / "listed.json")
    monkeypatch.setattr("cvxbirl.results.storage.MAX_LISTED", 0)
    fit.save(tmp_path / "packed.json")
    listed = json.loads((tmp_path / "listed.json").read_text())
    assert listed["tables"]["policy"] == fit.policy.tolist()
    assert set(json.loads((tmp_path / "packed.json").read_text())["tables"]["policy"]) == {"npz"}
    loaded = cb.load_fit(tmp_path / "packed.json")
    for name in "reward", "policy", "available", "unfolded_reward", "path", "covariance", "sample":
        np.testing.assert_array_equal(getattr(loaded, name), getattr(fit, name), strict=True)
    np.testing.assert_allclose(loaded.forecast().flows, fit.forecast().flows, atol=1e-12)


def test_a_damaged_model_is_refused(fit, tmp_path):
    fit.save(tmp_path)
    record = json.loads((tmp_path / "fit.json").read_text())
    record["model"]["npz"] = record["model"]["npz"][:400]
    (tmp_path / "fit.json").write_text(json.dumps(record))
    with pytest.raises(cb.InputError, match="not a readable fit"):
        cb.load_fit(tmp_path)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_released_fit_asks_for_a_problem_and_keeps_its_provenance(release, tmp_path):
    path = RELEASED / release / "fit.json"
    cb.load_fit(path).save(tmp_path)
    for fit in cb.load_fit(path), cb.load_fit(tmp_path):
        assert json.loads(path.read_text())["provenance"].items() <= fit.provenance.items()
        for ask in fit.forecast, fit.effect:
            with pytest.raises(cb.InputError, match="Give a Problem"):
                ask()


def test_released_results_get_the_doubts_that_their_files_support():
    home = RELEASED / "0.2.0"
    forecast = cb.load_fit(home / "discount.json").forecast(cb.load(home / "problem"))
    assert of_kind(forecast.notes, NoteKind.DISCOUNT_UNKNOWN)
    forecast = cb.load_draws(home / "draws.npz").forecast()
    assert forecast.determined and not forecast.welfare_determined


def test_a_fit_prints_the_note_on_pools_in_one_line_also_when_loaded(machines, tmp_path):
    fit = cb.fit(cb.estimate(machines.demos, 0.9, unseen="open"), "causal-maxent")
    fit.save(tmp_path)
    for each in fit, cb.load_fit(tmp_path):
        [pools] = of_kind(each.notes, NoteKind.POOLS)
        assert pools.short in str(each).splitlines() and pools not in str(each)
        assert each.expert.problem.estimation == fit.problem.estimation


def test_a_trial_changes_the_fitted_model_within_its_scope_and_no_other():
    given = random_problem(0, gaps=False)
    labels = {"states": given.mdp.states, "actions": given.mdp.actions, "unseen": "open"}
    mdp = cb.estimate(given.demos, given.mdp.discount, **labels).mdp
    problem = given.replace(mdp=mdp)
    fit = cb.fit(problem, "causal-maxent")
    variant = np.random.default_rng(8).normal(size=64)
    tried = mdp.varied(variant)
    other = random_mdp(np.random.default_rng(9), gaps=False)
    expected = fit.forecast(mdp.replace(transitions=dense(tried), discount=0.5)).welfare
    other = other.replace(discount=0.7)
    before = fit.forecast().welfare, fit.forecast(other).welfare
    with fit.expert.trying(Trial(0.5, variant)):
        for model in None, mdp, problem:
            assert fit.forecast(model).welfare == pytest.approx(expected)
        assert fit.forecast(other).welfare == before[1]
    assert fit.forecast().welfare == before[0] != pytest.approx(expected)


def test_a_population_of_coins_has_the_closed_form_forecast(mixture, tmp_path):
    mixture.save(tmp_path)
    odds = np.exp([fit.weights[0] for fit in mixture.fits])
    heads = mixture.shares @ (odds / (1 + odds))
    for each in mixture, cb.load_mixture(tmp_path):
        forecast = each.forecast(start=[10])
        assert forecast.flows[0] == pytest.approx(20 * np.array([1 - heads, heads]))
        assert forecast.welfare == pytest.approx(20 * mixture.shares @ np.log1p(odds))
        assert forecast.table()["stationary"].tolist() == pytest.approx([1 - heads, heads])
        assert forecast.welfare_determined and "type 1" in str(forecast)
    counts = mixture.forecast().sample(400, 12).action.reshape(400, 12).sum(axis=1)
    assert counts.mean() == pytest.approx(12 * heads, abs=0.5)
    assert counts.var() > 2 * 12 * heads * (1 - heads)  # a trajectory keeps its coin


def test_each_types_fit_is_that_of_its_members_at_its_weights(mixture):
    for fit in mixture.fits:
        held = cb.priors.Flat() * cb.priors.Fixed({"0": fit.weights[0]})
        there = cb.fit(fit.problem, "causal-maxent", prior=held)
        assert fit.log_likelihood == pytest.approx(there.log_likelihood)
        np.testing.assert_allclose(fit.policy, there.policy)


def test_a_mixture_has_a_column_for_each_type(coins, mixture):
    assert list(cb.table(mixture)) == ["type 0", "type 1"]
    table = cb.table({"pooled": cb.fit(coins, "causal-maxent"), "two": mixture})
    types = table[["two: type 0", "two: type 1"]]
    assert types.loc["share"].astype(float).tolist() == pytest.approx(mixture.shares, abs=1e-4)
    assert types.loc["BIC"].tolist() == [f"{mixture.bic:.3f}", ""]
    assert table.loc["share", "pooled"] == "" and "share" in table.to_latex()


def test_the_effect_of_a_weight_is_that_of_a_binomial_logit():
    demos = cb.Demonstrations([[(0, 0)], [(0, 1)]], weights=[10, 30])
    fit = cb.fit(cb.Problem(cb.MDP([[[1], [1]]], 0), demos, [[[0], [1]]], ["x"]), "causal-maxent")
    log_odds = np.log(3) + 1.959964 * np.sqrt(1 / 30 + 1 / 10) * np.array([0, -1, 1])
    doubled = fit.effect(start=[100], scale={"x": 2})
    gains = 100 * (np.logaddexp(0, 2 * log_odds) - np.logaddexp(0, log_odds))
    assert [doubled.welfare, *doubled.welfare_interval] == pytest.approx(gains, rel=1e-4)
    for weights in {"x": 0}, [0]:
        row = fit.effect(weights=weights).table().set_index(["figure", "of"]).loc["flow", "1"]
        assert [row.estimate, row.low, row.high, row.change] == pytest.approx([0.5] * 3 + [-0.25])
    ban = fit.effect(fit.problem.mdp.without(pairs=[(0, 1)]))
    assert ban.welfare == pytest.approx(np.log(1 / 4), rel=1e-5) and "change" in str(ban)
    assert fit.effect().welfare == 0 and "change" not in fit.effect().table()


def test_an_effect_keeps_the_fitted_trips_in_a_model_with_its_own(machines, fit):
    assert fit.effect(machines.replace(demos=[[(5, 1)]])).welfare == pytest.approx(0)


def test_forecasts_and_effects_can_be_pickled(machines, fit, mixture):
    results = fit.forecast(), draws_of(machines).forecast(), mixture.forecast()
    for result in (*results, fit.effect(scale={"upkeep_cost": 2})):
        unread = pickle.loads(pickle.dumps(result))
        text = str(result)
        assert str(unread) == text == str(pickle.loads(pickle.dumps(result)))


def test_a_fit_with_errors_on_demand_can_be_pickled_after_use(monkeypatch):
    for name in "FEW_WEIGHTS", "MAX_DENSE_CELLS", "MAX_SLOPES":
        monkeypatch.setattr(switches, name, 2)
    fit = cb.fit(random_problem(0, count=60), "causal-maxent")
    assert fit.uncertainty.on_demand and fit.covariance is None

    def interval(own):
        return own.interval(lambda w: own.forecast(weights=w).flows[0, 0])

    expected = interval(fit)
    assert fit.uncertainty.draws.roots
    assert interval(pickle.loads(pickle.dumps(fit))) == pytest.approx(expected)


def test_a_policy_by_goal_is_a_dict_or_a_function_wherever_one_is_asked_for(roads):
    fit, draws = cb.fit(roads, "causal-maxent"), draws_of(roads)
    by_index = {goal: fit.predict(roads, goal) for goal in roads.copy_goals.tolist()}
    by_label = {roads.mdp.states[goal]: policy for goal, policy in by_index.items()}
    forms = {"index": by_index, "label": by_label, "function": by_index.get}
    regrets = [draws.regrets(form) for form in forms.values()]
    assert np.ptp(regrets, axis=0).max() == 0 < regrets[0].min()
    methods = {name: lambda _, form=form: cb.Policy(form) for name, form in forms.items()}
    scores = cb.compare(roads, methods).log_likelihood[list(forms)]
    assert scores.notna().all() and scores.nunique() == 1


def test_no_module_of_results_fitting_or_sampling_is_in_an_import_circle():
    """Imports inside functions and for type checkers count too."""
    package, imports = Path(cb.__file__).parent, {}
    for room in "results", "fitting", "sampling":
        for path in (package / room).glob("*.py"):
            lines = re.findall(r"from cvxbirl\.(\S+) import (\([^)]*|.*)", path.read_text("utf-8"))
            members = {f"{to}.{name}" for to, names in lines for name in re.findall(r"\w+", names)}
            imports[f"{room}.{path.stem}"] = members | {to for to, _ in lines}
    order = list(TopologicalSorter(imports).static_order())  # which refuses a circle
    assert order.index("results.expert") < order.index("results.fit") < order.index("fitting.fit")
