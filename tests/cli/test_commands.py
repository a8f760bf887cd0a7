import json
import subprocess
import sys

import numpy as np
import pytest
from oracles import DATA, needs_data
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    record = run("demo", "--save", folder, "--json")
    assert (record["certified"]["verdict"], record["refuted"]["verdict"]) == (
        "optimal",
        "suboptimal",
    )
    return folder


def test_help_loads_no_solver():
    command = [sys.executable, "-X", "importtime", "-m", "cvxbirl", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "certify" in done.stdout
    assert not any(name in done.stderr for name in ("cvxpy", "numpy", "scipy", "pandas"))


def test_every_public_name_resolves():
    assert all(getattr(cb, name) for name in cb.__all__)


@needs_data
def test_the_bus_data_goes_from_fit_to_certificate(tmp_path):
    folder = DATA / "bus_engines" / "group_4"
    record = run("fit", folder, "--method", "ng-russell", "--out", tmp_path, "--json")
    assert record["weights"] == pytest.approx(
        {"replacement_cost": 4.737, "mileage_cost": 1.670}, abs=1e-3
    )
    tables = "--reward", tmp_path / "reward.csv", "--policy", tmp_path / "policy.csv"
    assert run("certify", folder, *tables, "--out", tmp_path / "proof.json").startswith("optimal")
    assert "model, reward, policy" in run(
        "verify", tmp_path / "proof.json", "--problem", folder, *tables
    )


def test_exit_statuses(demo, tmp_path):
    policy, proof = tmp_path / "up.csv", tmp_path / "proof.json"
    policy.write_text("state,action\n" + "".join(f"{state},up\n" for state in range(64)))
    record = run("certify", demo, "--policy", policy, "--out", proof, "--json", status=1)
    assert run("verify", proof, "--json")["witness"] == record["witness"]
    assert "another problem" in run("verify", proof, "--problem", demo, status=1)
    run("certify", demo, "--policy", policy, "--tolerance", 1000)
    run("verify", policy, status=2)
    assert "problem.toml" in run("fit", tmp_path, "--method", "maxent", "--json", status=2)["error"]
    assert "no parameters" in run("fit", demo, "--method", "maxent", "--beta", 2, status=2)
    assert "did not converge" in run(
        "fit", demo, "--method", "maxent", "--max-iterations", 1, status=3
    )


def test_outputs_never_replace_the_inputs_own_files(demo):
    before = {path: path.read_bytes() for path in demo.iterdir()}
    run("fit", demo, "--method", "maxent", "--out", demo, status=2)
    run("certify", demo, "--out", demo / "policy.csv", status=2)
    run("compare", demo, "--report", demo / "problem.toml", status=2)
    run("demo", "--save", demo, status=2)
    assert {path: path.read_bytes() for path in demo.iterdir()} == before


def test_the_prior_and_parameters_reach_the_fit(demo):
    record = run(
        "fit", demo, "--method", "boltzmann", "--beta", 2, "--prior", "gaussian(1)", "--json"
    )
    fit = cb.fit(cb.load(demo), cb.likelihoods.Boltzmann(2) * cb.priors.Gaussian(1))
    assert record["objective"] == pytest.approx(fit.objective)
    assert set(record["standard_errors"].values()) == {None}


def test_explain_and_compare_work_on_the_demo(demo, tmp_path):
    record = run("explain", demo, "--other", demo / "policy.csv", "--json")
    assert record["conflict"] == [] and record["widest_margin"] > 0 and record["worst_regret"] == 0
    record = run("compare", demo, "--report", tmp_path / "report.html", "--json")
    assert "truth" in record["methods"] and record["methods"]["ng-russell"]["regret"] < 0.1
    assert "cell_a1" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_labels_stay_text_in_the_terminal(tmp_path):
    moves = np.zeros((2, 2, 2))
    moves[0, :, 0] = moves[1, :, 1] = 1
    mdp = cb.MDP(moves, 0.5, states=["[red]", "\x1b[2J"], actions=["=1+1", "<b>x</b>"])
    cb.save(
        cb.Problem(mdp, None, [[[1], [0]], [[1], [0]]], ["[/bold]"], [[0, 1], [2, 0]], [0, 1]),
        tmp_path,
    )
    refuted, explained = run("certify", tmp_path, status=1), run("explain", tmp_path)
    assert '"[red]", "<b>x</b>" gains 1 over the policy\'s "=1+1"' in refuted
    assert "contradict" in explained and "[/bold]" in explained and r"\x1b[2J" in explained


def test_a_proof_on_an_estimated_model_says_what_unseen_actions_are(tmp_path):
    (tmp_path / "problem.toml").write_text("discount = 0.5")
    steps = "".join(f"1,{step},{pair}\n" for step, pair in enumerate(["a,x", "b,x", "b,y", "a,x"]))
    (tmp_path / "demonstrations.csv").write_text("trajectory,step,state,action\n" + steps)
    (tmp_path / "policy.csv").write_text("state,action\na,x\nb,x\n")
    (tmp_path / "reward.csv").write_text("state,action,reward\na,x,0\na,y,1\nb,x,1\nb,y,0\n")
    proof, certify = tmp_path / "proof.json", ("certify", tmp_path, "--estimate")
    assert "--unseen" in run(*certify, status=2)
    run(*certify, "--unseen", "closed")
    run(*certify, "--unseen", "open", "--out", proof, status=1)
    run("verify", proof, "--problem", tmp_path, "--estimate", "--unseen", "open")
    (tmp_path / "features.csv").write_text("state,action,f\na,x,0\na,y,1\nb,x,1\nb,y,0\n")
    run(*certify, status=1)  # the features say that "y" is available in "a"
