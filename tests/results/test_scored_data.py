"""Which demonstrations a fit agrees to score, and which starts to forecast from."""

import json

import pytest

import cvxbirl as cb


@pytest.fixture
def problem():
    return cb.worlds.demonstrate(cb.worlds.machine_replacement(6), 20, 5, "soft")


def test_a_fit_that_allowed_impossible_steps_scores_them(problem):
    jumps = [*problem.demos.trajectories, [(0, 0), (5, 1)]]
    lenient = problem.replace(demos=jumps, allow_impossible=True)
    fit = cb.fit(lenient, "causal-maxent")
    assert fit.score(lenient.demos) == pytest.approx(fit.log_likelihood / lenient.counts.sum())


def test_demonstrations_without_the_fits_horizon_get_advice_that_works(problem):
    fit = cb.fit(problem.with_horizon(5), "causal-maxent")
    with pytest.raises(cb.InputError, match=r"impossible.*with_horizon"):
        fit.score(problem.demos)
    assert fit.score(problem.with_horizon(5)) == pytest.approx(fit.log_likelihood / 100)


def test_a_fit_stored_without_its_model_does_not_forecast_trips_without_their_goals(tmp_path):
    roads = cb.worlds.demonstrate(cb.worlds.road_network(20, 2), 20, expert="soft")
    fit = cb.fit(roads, "causal-maxent")
    fit.save(tmp_path)
    record = json.loads((tmp_path / "fit.json").read_text())
    del record["model"]
    (tmp_path / "fit.json").write_text(json.dumps(record))
    loaded = cb.load_fit(tmp_path)
    for start in (None, {0: 1}):
        with pytest.raises(cb.InputError, match="had goals"):
            loaded.forecast(roads.mdp, start)
    trip = {(0, roads.demos.goals[0]): 1}
    found = loaded.forecast(roads.mdp, trip).welfare
    assert found == pytest.approx(fit.forecast(start=trip).welfare)
