import pickle

import pandas as pd
import pytest

import cvxbirl as cb
from cvxbirl.model.fingerprint import fingerprint

WORLD = cb.worlds.machine_replacement(4, 0.9)
RUNS = cb.worlds.demonstrate(WORLD, 4, 3, "soft").demos.trajectories
DEMOS = cb.Demonstrations(RUNS, weights=[1, 0, 2, 1], clusters=["=north", 7, 7, "=north"])
PANEL = pd.DataFrame(
    {"firm": list("bbaacc"), "year": [0, 1] * 3, "x": [0, 1] * 3, "did": list("uvvuuv")}
).assign(market=list("ssnnss"))


def from_panel(frame):
    options = {"state": {"x": None}, "discount": 0.9, "unseen": "open", "cluster": "market"}
    return cb.from_panel(frame, id="firm", time="year", choice="did", **options)


def test_clusters_follow_their_trajectories_through_selection_builders_and_saving(tmp_path):
    labels = ["=north", "7", "=north"]
    problem = WORLD.replace(demos=DEMOS)
    assert DEMOS.cluster.tolist() == [0, 1, 0] and "in 2 clusters" in repr(DEMOS)
    assert DEMOS.select([1, 1, 0]).clusters.tolist() == ["7", "7", "=north"]
    cb.save(problem, tmp_path)
    copies = cb.load(tmp_path), pickle.loads(pickle.dumps(problem))
    for built in (problem.with_horizon(3), problem.with_history(), *copies):
        assert built.demos.clusters.tolist() == labels
    both = cb.stack({"a": problem, "b": WORLD.replace(demos=RUNS[:2])})
    assert both.demos.clusters.tolist() == [*labels, "b: 0", "b: 1"]
    assert fingerprint(problem) != fingerprint(WORLD.replace(demos=DEMOS.replace(clusters=None)))


def test_a_column_gives_each_individual_or_trip_its_cluster():
    problem = from_panel(PANEL)
    assert dict(zip(problem.demos.names, problem.demos.clusters)) == {"a": "n", "b": "s", "c": "s"}
    assert not any("not read" in note for note in problem.notes)
    links = pd.DataFrame({"link": ["ab", "bc"], "from": ["a", "b"], "to": ["b", "c"], "km": 1})
    trips = pd.DataFrame({"trip": [2, 1, 1], "step": [0, 0, 1], "link": ["ab", "ab", "bc"]})
    town = cb.from_network(links, trips.assign(driver=["x", "y", "y"]), cluster="driver")
    assert town.demos.clusters.tolist() == ["y", "x"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.Demonstrations(RUNS, clusters=[1, 2]), "each of 4 trajectories"),
        (lambda: cb.Demonstrations(RUNS, clusters=[1, None, 1, 2]), '"1" has no cluster'),
        (lambda: from_panel(PANEL.assign(market=list("snnnss"))), '"b" has two different markets'),
        (lambda: from_panel(PANEL.assign(market=[None, *"snnss"])), '"market" is'),
        (lambda: from_panel(PANEL.drop(columns="market")), "market"),
    ],
)
def test_bad_clusters_are_refused(call, message):
    with pytest.raises(cb.InputError, match=message):
        call()
