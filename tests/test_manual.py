"""The manual leaves out no public name, command, example or page."""

import ast
import inspect
import re
from types import ModuleType

import pytest
from oracles import ROOT
from typer.main import get_command

import cvxbirl as cb
from cvxbirl.cli.app import app

STUB = ast.parse((ROOT / "cvxbirl" / "__init__.pyi").read_text(encoding="utf-8"))
PUBLIC = [alias.name for node in STUB.body for alias in getattr(node, "names", [])]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PUBLIC)
def test_the_reference_links_a_public_name_to_its_source(name):
    """The site's pages of docstrings are generated from these links."""
    thing = inspect.unwrap(getattr(cb, name))
    path = inspect.getfile(thing).replace("\\", "/").rsplit("/cvxbirl/", 1)[1]
    assert f"[`{name}`](../cvxbirl/{path})" in read("docs/api.md")


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_of_its_own(name):
    """The site leaves out a module's member that has none."""
    thing = getattr(cb, name)
    members = [getattr(thing, n) for n in thing.__all__] if isinstance(thing, ModuleType) else []
    for each in [thing, *filter(callable, members)]:
        assert ast.get_docstring(definition(each)), each


def definition(thing):
    tree = ast.parse(inspect.getsource(thing))
    return tree if isinstance(thing, ModuleType) else tree.body[0]


def test_the_conventions_name_every_command():
    listed = read("docs/reference.md").split("## Commands")[1].split("\n## ")[0]
    assert set(get_command(app).commands) <= set(re.findall(r"`(\w+)", listed))


def test_getting_started_lists_every_example():
    listed = re.findall(r"\(\.\./examples/(.+?)\)", read("docs/getting-started.md"))
    assert set(listed) == {path.name for path in ROOT.glob("examples/*.py")}


@pytest.mark.parametrize("contents", ["README.md", "docs/index.md"])
def test_the_tables_of_contents_link_every_page(contents):
    linked = re.findall(r"\]\((?:docs/)?([\w-]+\.md)", read(contents))
    assert {page.name for page in ROOT.glob("docs/*.md")} - set(linked) <= {"index.md"}
