"""Build hooks for mkdocs: the pages that exist only on the site.

The manual is plain Markdown, whose links lead to files of the repository. On the site each such
file becomes a page, and each row of api.md becomes a page of docstrings.
"""

import re
from pathlib import Path

from markdown.extensions.toc import slugify
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page
from typer.main import get_command
from typer.testing import CliRunner

import cvxbirl
from cvxbirl.cli.app import app

ROOT = Path(__file__).parents[2]
OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+)")
NAME_LINK = re.compile(r"\[`(\w+)`\]\(\.\./([^)]+)\.py\)")
TOPIC_ROW = re.compile(r"(?m)^\| ([^|]+) \|([^|]*\[`[^|]*)\|([^|]*)\|$")


def on_config(config: MkDocsConfig) -> None:
    """List the generated reference in the navigation, after api.md."""
    reference = next(part["Reference"] for part in config.nav if "Reference" in part)
    python = next(part["Python"] for part in reference if "Python" in part)
    python += [_topic_page(topic) for topic, _, _ in _topics()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    pages = {"commands.md": _commands()}
    for topic, calls, results in _topics():
        pages[_topic_page(topic)] = _docstrings(topic, calls, results)
    for file in files.documentation_pages():
        if file.src_uri != "api.md":
            for path in OUTSIDE_LINK.findall(file.content_string):
                pages[_source_page(path)] = _source(path)
    for address, text in pages.items():
        files.append(File.generated(config, address, content=text))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point each link that leaves docs/ at the page that stands for its file."""
    if page.file.src_uri == "api.md":
        return NAME_LINK.sub(lambda link: f"[`{link[1]}`][{_identifier(link)}]", markdown)
    if page.file.generated_by:
        return markdown
    return OUTSIDE_LINK.sub(lambda link: f"]({_source_page(link[1])}", markdown)


def _topics() -> list[tuple[str, list[str], list[str]]]:
    """The rows of api.md: a topic, what users call, and what they get back."""
    rows = TOPIC_ROW.findall((ROOT / "docs" / "api.md").read_text(encoding="utf-8"))
    return [(topic, _identifiers(calls), _identifiers(results)) for topic, calls, results in rows]


def _identifiers(cell: str) -> list[str]:
    return [_identifier(link) for link in NAME_LINK.finditer(cell)]


def _identifier(link: re.Match[str]) -> str:
    """A result's class that is not exported is found in its own module."""
    name, path = link.groups()
    return f"{'cvxbirl' if name in dir(cvxbirl) else path.replace('/', '.')}.{name}"


def _topic_page(topic: str) -> str:
    return f"api/{slugify(topic, '-')}.md"


def _docstrings(topic: str, calls: list[str], results: list[str]) -> str:
    no_constructor = "    options: {merge_init_into_class: false}"
    blocks = [f"::: {name}" for name in calls]
    blocks += [f"::: {name}\n{no_constructor}" for name in results]
    return "\n\n".join([f"# {topic}", *blocks])


def _commands() -> str:
    parts = ["# Commands", "This is what `cvxbirl COMMAND --help` prints."]
    for name in get_command(app).commands:
        usage = CliRunner().invoke(app, [name, "--help"], prog_name="cvxbirl").output
        parts += [f"## {name}", f"```text\n{usage}```"]
    return "\n\n".join(parts)


def _source_page(path: str) -> str:
    return path if path.endswith(".md") else f"source/{path}.md"


def _source(path: str) -> str:
    text = (ROOT / path).read_text(encoding="utf-8")
    if path.endswith(".md"):
        return text.replace("](docs/", "](")
    unsearched = "---\nsearch: {exclude: true}\n---"
    return f"{unsearched}\n# `{path}`\n\n````{Path(path).suffix[1:]}\n{text}````\n"
