"""The examples, and the snippets in the manual, run as they are printed."""

import re
import runpy
import shlex
import sys

import pytest
from oracles import DATA, ROOT, needs_data
from typer.testing import CliRunner

from cvxbirl.cli.app import app

EXPECTED = {
    "audit_q_learning": r"(?s)^suboptimal: .*Checked again from the file: suboptimal",
    "certify_a_policy": r'(?s)^optimal.*suboptimal.*"worn", "repair"',
    "constrain_the_region": r"\noptimal",
    "machine_replacement": r"(?s)±.*now: .*subsidised: ",
    "own_likelihood": r"trembling +0\.0",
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
    now, subsidised = map(float, re.findall(r": ([\d.]+) replacements", capsys.readouterr().out))
    assert subsidised > now > 0


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_a_page_has_working_links_and_snippets(page, tmp_path, monkeypatch):
    """A page's blocks run in order in one folder. A block with a title is written to that file."""
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for kind, title, body in re.findall(r'(?ms)^```(\w+)(?: title="(.+?)")?\n(.*?)^```', text):
        if title:
            (tmp_path / title).parent.mkdir(exist_ok=True)
            (tmp_path / title).write_text(body, encoding="utf-8")
        elif kind == "python":
            exec(body, names)
        elif kind == "sh":
            for line in re.findall(r"(?m)^cvxbirl (.*)", body):
                result = CliRunner().invoke(app, shlex.split(line, comments=True))
                assert result.exit_code == 0, (line, result.output)
