"""`cvxbirl panel` and `cvxbirl network`: make a problem folder from raw tables."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import cvxbirl as cb
from cvxbirl.cli.options import Json
from cvxbirl.cli.output import reporting_errors, say, say_json
from cvxbirl.errors import InputError

MAX_BINS = 1_000_000  # that LOW:HIGH:WIDTH may make

Out = Annotated[Path, Option(help="The problem folder to write.", show_default=False)]
_STATE = (
    "A column of the state: NAME if it is discrete, else its bin edges as NAME=LOW:HIGH:WIDTH or "
    "NAME=EDGE,EDGE,... Repeat it for more columns."
)
_PERIOD = (
    "The time of one step: a number, or a pandas frequency such as B (working days) or Q. By "
    "default it is read from the rows' spacing."
)
_LAW = (
    'What a column\'s next value depends on, such as "demand=demand" or "stock=stock,choice". '
    "Repeat it. The data choose for the other columns."
)
_FEATURE = (
    'Such as "upkeep = -0.001 * miles if keep": a product of numbers, COLUMN, COLUMN^POWER and '
    "COLUMN=VALUE, for one choice or for all. Repeat it; terms of one name are added."
)


def panel(
    table: Annotated[Path, Argument(help="A row for each individual and period.")],
    out: Out,
    id: Annotated[str, Option(help="The column that names the individual.")],
    time: Annotated[str, Option(help="The column of numbers or dates.")],
    choice: Annotated[str, Option(help="The column of choices.")],
    state: Annotated[list[str], Option(metavar="COLUMN[=EDGES]", help=_STATE)],
    discount: Annotated[float, Option(help="For one period.")],
    feature: Annotated[list[str] | None, Option(metavar="NAME=TERM", help=_FEATURE)] = None,
    unseen: Annotated[
        str | None,
        Option(metavar="open|closed", help="Is a choice available where it was never made?"),
    ] = None,
    final: Annotated[
        list[str] | None, Option(metavar="CHOICE", help="A choice that ends the episode.")
    ] = None,
    count: Annotated[
        str | None, Option(help="A column of how many individuals each stands for.")
    ] = None,
    period: Annotated[str | None, Option(help=_PERIOD)] = None,
    law: Annotated[list[str] | None, Option(metavar="COLUMN=PARENTS", help=_LAW)] = None,
    cluster: Annotated[
        str | None, Option(help="A column, such as a market, within which errors may correlate.")
    ] = None,
    json: Json = False,
) -> None:
    """Make a problem folder from a panel, and estimate its transitions."""
    from cvxbirl.cli.terms import Term, check_choices, feature_function

    with reporting_errors(json):
        _check_output(out, table)
        terms = [Term.parse(text) for text in feature or ()]
        problem = cb.from_panel(
            table,
            id=id,
            time=time,
            choice=choice,
            state=dict(map(_state_column, state)),
            discount=discount,
            features=feature_function(terms) if terms else None,
            unseen=unseen,
            final=final or (),
            count=count,
            period=_number_or_frequency(period),
            laws=_laws(law or []),
            cluster=cluster,
        )
        check_choices(terms, problem.mdp.actions)
        _write(problem, out, json)


def network(
    links: Annotated[Path, Argument(help="Columns link, from, to, and attributes.")],
    trips: Annotated[Path, Argument(help="Columns trip, step and link.")],
    out: Out,
    turns: Annotated[
        Path | None, Option(help="Columns from_link, to_link, and attributes.")
    ] = None,
    unlisted_turns: Annotated[
        str, Option(metavar="open|closed", help="Is a turn allowed if --turns lacks it?")
    ] = "open",
    cluster: Annotated[
        str | None, Option(help="A column of the trips, such as the driver, to cluster errors by.")
    ] = None,
    gaps: Annotated[
        str | None, Option(metavar="skip", help="Read links that do not join as a gap in the trip.")
    ] = None,
    json: Json = False,
) -> None:
    """Make a route-choice problem folder from links and trips."""
    with reporting_errors(json):
        _check_output(out, links, trips, turns)
        problem = cb.from_network(
            links, trips, turns, unlisted_turns=unlisted_turns, cluster=cluster, gaps=gaps
        )
        _write(problem, out, json)


def _laws(texts: list[str]) -> dict[str, list[str]]:
    """Each column's parents, from the texts of --law."""
    laws = {}
    for text in texts:
        column, equals, parents = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(
                f'--law "{text}" cannot be read. Write it like demand=demand or stock=stock,choice.'
            )
        if column in laws:
            raise InputError(f'--law is given twice for "{column}". List all its parents in one.')
        laws[column] = [parent.strip() for parent in parents.split(",") if parent.strip()]
    return laws


def _number_or_frequency(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def _state_column(text: str) -> tuple[str, list[float] | None]:
    """The name and bin edges in the text of one --state."""
    name, binned, edges = (part.strip() for part in text.partition("="))
    try:
        if ":" in edges:
            return name, _even_edges(*edges.split(":"))
        return name, [float(edge) for edge in edges.split(",")] if binned else None
    except (ValueError, ZeroDivisionError):
        raise InputError(
            f'--state "{text}" cannot be read. Write it like miles=0:450000:5000, with a width '
            f"that divides the range into at most {MAX_BINS:,} bins, or like miles=0,100,500,inf."
        ) from None


def _even_edges(*limits: str) -> list[float]:
    """In fractions, so that a width of 0.1 divides a range of 0.3."""
    low, high, width = (Fraction(repr(float(limit))) for limit in limits)
    bins, rest = divmod(high - low, width)
    if rest or not 0 < bins <= MAX_BINS:
        raise ValueError
    return [float(low + number * width) for number in range(bins + 1)]


def _check_output(out: Path, *inputs: Path | None) -> None:
    """Saving replaces a folder's own tables, so none of them may be an input."""
    from cvxbirl.files.folder import PROBLEM

    PROBLEM.check_output(out, filter(None, inputs))


def _write(problem: "cb.Problem", out: Path, as_json: bool) -> None:
    """Save the problem, and print its size and notes."""
    cb.save(problem, out)
    mdp = problem.mdp
    demos = problem.demos
    sizes = {
        "states": mdp.n_states,
        "actions": mdp.n_actions,
        "trajectories": 0 if demos is None else len(demos),
        "decisions": 0 if demos is None else len(demos.state),
    }
    if as_json:
        lists = {"features": problem.feature_names, "notes": problem.notes}
        return say_json({"folder": str(out)} | sizes | lists)
    counts = sizes | {"features": len(problem.features)}
    say(f"Wrote {out}: {', '.join(f'{name} {size:,}' for name, size in counts.items())}.")
    for note in problem.notes:
        say(note)
