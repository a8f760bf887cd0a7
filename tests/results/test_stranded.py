import pickle

import pandas as pd
import pytest

import cvxbirl as cb

ROADS = [("sa", 1), ("ab", 1), ("bc", 1), ("ac", 3), ("bd", 2), ("ec", 1), ("cf", 1)]
LINKS = pd.DataFrame([(n, *n, km) for n, km in ROADS], columns=["link", "from", "to", "km"])
ROUTES = ["sa ab bc"] * 6 + ["sa ac"] * 2 + ["sa ab bd", "ec cf"]
ROWS = [(n, k, link) for n, way in enumerate(ROUTES) for k, link in enumerate(way.split())]
TOWN = cb.from_network(LINKS, pd.DataFrame(ROWS, columns=["trip", "step", "link"]))
CLOSED = TOWN.mdp.without([TOWN.mdp.states.index(link) for link in ("ab", "ec")])
LOST = {("sa", "junction d"): 0.1, ("ec", "junction f"): 0.1}
REST = {("sa", "junction c"): 0.8}


@pytest.fixture(scope="module")
def fit():
    return cb.fit(TOWN, "causal-maxent")


def test_a_refusal_lists_every_stranded_trip_and_names_the_option(fit):
    listed = '"sa" to "junction d", from "ec" to "junction f".*stranded="drop"'
    for call in (fit.forecast, fit.effect):
        with pytest.raises(cb.InputError, match=listed):
            call(CLOSED)
    with pytest.raises(cb.InputError, match="none is left"):
        fit.forecast(CLOSED, LOST, stranded="drop")
    with pytest.raises(cb.InputError, match='Did you mean "drop"'):
        fit.forecast(CLOSED, stranded="dorp")


def test_dropping_leaves_the_other_trips_their_counts(fit):
    draws = cb.sample_posterior(TOWN, "causal-maxent", draws=20, chains=1)
    for result in (fit, draws, cb.fit_mixture(TOWN, 1)):
        forecast = result.forecast(CLOSED, stranded="drop")
        assert forecast.welfare == pytest.approx(result.forecast(CLOSED, REST).welfare)
        assert forecast.stranded == pytest.approx(LOST)
        assert sum("20.0% of the demand" in note for note in forecast.notes) == 1
    forecast = pickle.loads(pickle.dumps(fit.forecast(CLOSED, stranded="drop")))
    assert forecast.welfare == pytest.approx(0.8 * 3 * fit.weights[0])
    assert fit.forecast(stranded="drop").stranded == {}


def test_an_effect_compares_the_same_trips_before_and_after(fit):
    closing = fit.effect(CLOSED, stranded="drop")
    assert closing.welfare == pytest.approx(fit.effect(CLOSED, REST).welfare)
    opening = fit.effect(TOWN.mdp, baseline=(CLOSED, None), stranded="drop")
    assert opening.welfare == pytest.approx(-closing.welfare) and opening.welfare > 0
