import json
import os

import distributed
import numpy as np
import pytest
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.agents import links
from cvxbirl.cli.app import app
from cvxbirl.errors import SolverError
from cvxbirl.likelihoods.route_choice import Trips

LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}


@pytest.fixture
def trips(monkeypatch):
    monkeypatch.setattr(links, "GOALS_AT_A_TIME", 4)
    return cb.worlds.demonstrate(cb.worlds.road_network(200, 14), 300, expert="soft")


def numbers(fit):
    return [fit.objective, *fit.weights, *fit.standard_errors]


def test_the_numbers_are_the_same_on_any_cores_and_on_a_cluster(trips, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    alone = cb.fit(trips, "causal-maxent")
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    assert numbers(cb.fit(trips, "causal-maxent")) == numbers(alone)
    cb.save(trips, tmp_path)
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster:
        address = cluster.scheduler_address
        assert numbers(cb.fit(trips, "causal-maxent", scheduler=address)) == numbers(alone)
        before = cluster.scheduler.n_tasks
        command = ["fit", str(tmp_path), "--method", "causal-maxent", "--json"]
        printed = CliRunner().invoke(app, [*command, "--scheduler", address]).stdout
        assert cluster.scheduler.n_tasks > before > 4 * alone.iterations
    np.testing.assert_allclose(list(json.loads(printed)["weights"].values()), alone.weights)


def test_a_cluster_that_is_lost_stops_the_fit(trips, monkeypatch):
    with distributed.LocalCluster(n_workers=1, processes=False, **LOOPBACK) as cluster:

        def at(self, weights, warm=None, at=Trips.at):
            if warm:
                cluster.close()
            return at(self, weights)

        monkeypatch.setattr(Trips, "at", at)
        with pytest.raises(SolverError, match="was lost"):
            cb.fit(trips, "causal-maxent", scheduler=cluster.scheduler_address)


def test_a_fit_without_blocks_of_goals_refuses_a_scheduler_before_it_connects(trips, monkeypatch):
    monkeypatch.delattr(distributed, "Client")
    for problem, method, reason in [
        (cb.worlds.demonstrate(cb.worlds.gridworld(4), 5, 5), "causal-maxent", "has a goal"),
        (trips.replace(mdp=trips.mdp.replace(discount=0.9)), "causal-maxent", "would not fit"),
        (trips, "max-margin", "only causal-maxent"),
    ]:
        with pytest.raises(cb.InputError, match=reason):
            cb.fit(problem, method, scheduler="unused")
