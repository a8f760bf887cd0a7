"""The examples, and the snippets in the manual, run as they are printed."""

import re
import runpy
import shlex
import sys

import numpy as np
import pandas as pd
import pytest
from oracles import DATA, ROOT, needs_data
from typer.testing import CliRunner

from cvxbirl.cli.app import app

BLOCK = r'(?ms)^```(\w+)(?: title="(.+?)")?\n(.*?)^```'
EXPECTED = {
    "audit_q_learning": r"(?s)^suboptimal: .*Checked again from the file: suboptimal",
    "certify_a_policy": r'(?s)^optimal.*suboptimal.*"worn", "repair"',
    "constrain_the_region": r"\noptimal",
    "machine_replacement": r"(?s)±.*now: .*subsidised: ",
    "own_likelihood": r"trembling +0\.0",
    "reuse_regions": r"(?s)ascent, regions reused .*ascent, afresh +[\d.]+ +\d+\.0 +0\.0 .*MCMC",
    "safe_policy": r"(?s)best on average: 0\.9\d steps in water.*safe: 0\.00 steps in water",
    "sweep": r"ng-russell( +0\.\d+){3}",
    "table_1": r"MaxEnt +0\.\d+",
}


def run(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_an_example_prints_its_result(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(name, monkeypatch)
    assert re.search(EXPECTED[name], capsys.readouterr().out)


@needs_data
def test_the_replacement_example_takes_the_bus_data(monkeypatch, capsys):
    run("machine_replacement", monkeypatch, str(DATA / "bus_engines" / "group_4"))
    printed = capsys.readouterr().out
    now, subsidised = map(float, re.findall(r": ([\d.]+) replacements", printed))
    assert subsidised > now > 0
    assert float(re.search(r"worth ([\d.]+)", printed)[1]) == pytest.approx(773, abs=1)


@needs_data
def test_the_manuals_few_lines_take_the_shuffled_bus_panel_to_its_demand(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = pd.read_csv(DATA / "bus_engines" / "group_4" / "demonstrations.csv").dropna()
    months = pd.date_range("1975-01-01", periods=200, freq="MS")[log["step"]]
    miles = 5000 * log["state"] + np.random.default_rng(0).integers(5000, size=len(log))
    panel = {"bus": log["trajectory"], "month": months, "miles": miles, "decision": log["action"]}
    pd.DataFrame(panel).sample(frac=1, random_state=0).to_csv("buses.csv", index=False)
    page, names = (ROOT / "docs" / "machine-replacement.md").read_text(encoding="utf-8"), {}
    [snippet] = [body for _, _, body in re.findall(BLOCK, page) if "from_panel" in body]
    assert len(list(filter(str.strip, snippet.splitlines()))) < 15
    exec(snippet, names)
    # The published curve has transitions estimated in another way, and a 3% lower upkeep.
    assert [names["curve"][0], names["curve"][-1]] == pytest.approx([1.533931, 0.104928], rel=0.02)
    assert (names["low"] < names["curve"]).all() and (names["curve"] < names["high"]).all()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_a_page_has_working_links_and_snippets(page, tmp_path, monkeypatch):
    """A page's blocks run in order in one folder. A block with a title is written to that file."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    if "from_storm(" in text or ".prism" in text:
        pytest.importorskip("stormpy")  # it has no wheel for Windows
    for kind, title, body in re.findall(BLOCK, text):
        if title:
            (tmp_path / title).parent.mkdir(exist_ok=True)
            (tmp_path / title).write_text(body, encoding="utf-8")
        elif kind == "python":
            exec(body, names)
        elif kind == "sh":
            for line in re.findall(r"(?m)^cvxbirl (.*)", body):
                result = CliRunner().invoke(app, shlex.split(line, comments=True))
                assert result.exit_code == 0, (line, result.output)
