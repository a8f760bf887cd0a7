"""The `cvxbirl` command. Commands import what they need when they run, so that help is instant."""

import io
import sys
from typing import Annotated

import typer

from cvxbirl import __version__
from cvxbirl.cli import building, demo, explain, fitting, forecast, posterior, proofs, studies
from cvxbirl.cli.status import status_of

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    building.panel,
    building.network,
    fitting.fit,
    forecast.forecast,
    posterior.posterior,
    proofs.certify,
    proofs.verify,
    explain.explain,
    studies.compare,
    studies.sweep,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version)
    ] = False,
) -> None:
    """Inverse reinforcement learning on tabular MDPs, with exact proofs.

    Exit status: 0 done; 1 suboptimal, a refuted bound on a value, or an invalid certificate; 2 bad
    input, or an output that cannot be written; 3 undecided, or no solver succeeded; 4 out of
    memory, or a crash; 130 interrupted; 141 a closed pipe.
    """


def main() -> None:
    """Run the command line, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(status_of(lambda: app(prog_name="cvxbirl")))
