"""`cvxbirl forecast`: `Fit.effect`, with a problem folder as the baseline."""

from pathlib import Path
from typing import Annotated

from typer import Option

import cvxbirl as cb
from cvxbirl.cli.options import AllowImpossible, Estimate, Folder, Json, Unseen, input_files
from cvxbirl.cli.output import reporting_errors, say, say_json, say_table
from cvxbirl.errors import InputError


def forecast(
    folder: Folder,
    fit: Annotated[Path | None, Option(help="A stored fit, from `cvxbirl fit --out`.")] = None,
    hidden_type: Annotated[
        int | None, Option("--type", min=0, help="If --fit is a mixture: which type, from 0.")
    ] = None,
    method: Annotated[
        str | None, Option(help="Without --fit, the method to fit; causal-maxent by default.")
    ] = None,
    model: Annotated[
        Path | None, Option(help="A changed problem folder, with the same features' names.")
    ] = None,
    close: Annotated[
        list[str] | None, Option(metavar="STATE", help="A state or link to close. Repeat it.")
    ] = None,
    closures: Annotated[
        Path | None, Option(help="A table of what to close: state, and action for a pair.")
    ] = None,
    weight: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help='Set a weight, or scale it as "NAME*=0.5". Repeat it.'),
    ] = None,
    weights: Annotated[
        Path | None, Option(help="A table of weights to set: feature and weight.")
    ] = None,
    demand: Annotated[
        Path | None,
        Option(help="A table of state, goal (optional) and count. By default, the trajectories'."),
    ] = None,
    stranded: Annotated[
        str | None, Option(metavar="drop", help="Go on without the trips that have no route.")
    ] = None,
    horizon: Annotated[int | None, Option(help="Stop every episode after so many steps.")] = None,
    level: Annotated[float, Option(help="The intervals' confidence.")] = 0.95,
    out: Annotated[Path | None, Option(help="A CSV file for a row by state and action.")] = None,
    estimate: Estimate = False,
    unseen: Unseen = None,
    allow_impossible: AllowImpossible = False,
    json: Json = False,
) -> None:
    """Forecast behaviour and welfare, and what a change would do to them."""
    from cvxbirl.cli.scenario import closed, weight_changes
    from cvxbirl.files.atomic import check_target, write_files
    from cvxbirl.files.writing import frame_writer
    from cvxbirl.model.checks import check_level
    from cvxbirl.results.starts import Demand, as_demand

    def load(path: Path) -> "cb.Problem":
        return cb.load(path, estimate=estimate, unseen=unseen, allow_impossible=allow_impossible)

    def limited(own: "cb.Problem") -> "cb.Problem":
        return own if horizon is None else own.with_horizon(horizon)

    with reporting_errors(json):
        if fit and method:
            raise InputError("--fit has its own method. Give --fit or --method, not both.")
        if hidden_type is not None and not fit:
            raise InputError("--type is one of a stored mixture's. Give --fit too.")
        check_level(level)
        if out:
            check_target(out, _inputs(folder, model, fit, closures, weights, demand))
        problem = load(folder)
        changed = closed(load(model) if model else problem, close or (), closures)
        trips = as_demand(changed.mdp, demand, problem)
        result = (
            _stored(fit, hidden_type)
            if fit
            else cb.fit(limited(problem), method or "causal-maxent")
        )
        changes = weight_changes(result.feature_names, weight or (), weights)
        notes = [*_stored_notes(result, problem, horizon), *changed.notes, *changes.notes]
        baseline: tuple[cb.Problem, Demand] | bool = False
        if model or close or closures or weight or weights:
            try:
                baseline = limited(closed(problem)), as_demand(problem.mdp, demand, problem)
            except InputError as error:
                notes.append(f"No change is shown, since in {folder}: {error}")
        effect = result.effect(
            limited(changed),
            trips,
            changes.values,
            level,
            scale=changes.factors,
            baseline=baseline,
            stranded=stranded,
        )
        starts = effect.forecast.demand.counts.sum()
        table = effect.by_state() if out or json else None
        notes = list(dict.fromkeys([*notes, *effect.notes]))
        if out and table is not None:
            write_files({out: frame_writer(table)})
        if json and table is not None:
            record = {"method": result.method, "level": level, "starts": starts}
            record |= {name: getattr(effect.forecast, name) for name in _FACTS}
            record["stranded"] = [
                {"state": state, "goal": goal, "count": count}
                for (state, goal), count in effect.forecast.stranded.items()
            ]
            record["summary"] = effect.table().to_dict("records")
            record["table"] = table.to_dict("records")
            return say_json(record | {"notes": notes})
        say(f"{result.method}, from starts that add up to {starts:.6g}")
        say_table(effect.cells())
        for note in notes:
            say(note)
        if out:
            say(f"Wrote {out}.")


_FACTS = "welfare", "determined", "welfare_determined"


def _inputs(
    folder: Path, model: Path | None, fit: Path | None, *tables: Path | None
) -> tuple[Path, ...]:
    """Every file that the command may read, so that --out replaces none."""
    from cvxbirl.results.fit import FIT_FORMAT
    from cvxbirl.results.mixture import MIXTURE_FORMAT

    names = FIT_FORMAT.head, *FIT_FORMAT.companions, MIXTURE_FORMAT.head
    stored = [fit / name for name in names] if fit and fit.is_dir() else [fit]
    return *input_files(folder, *stored, *tables), *(input_files(model) if model else ())


def _stored(path: Path, hidden_type: int | None) -> "cb.Fit":
    """The fit at this path, or this type of the mixture there."""
    from cvxbirl.results.fit import FIT_FORMAT
    from cvxbirl.results.mixture import MIXTURE_FORMAT

    only_mixture = path.name == MIXTURE_FORMAT.head or (
        MIXTURE_FORMAT.is_in(path) and not FIT_FORMAT.is_in(path)
    )
    if hidden_type is None and not only_mixture:
        return cb.load_fit(path)
    fits = cb.load_mixture(path).fits
    if hidden_type is None or hidden_type >= len(fits):
        raise InputError(f"{path} holds a mixture. Give a --type from 0 to {len(fits) - 1}.")
    return fits[hidden_type]


def _stored_notes(fit: "cb.Fit", problem: "cb.Problem", horizon: int | None) -> list[str]:
    """How the folder's model differs from the one that a stored fit was made on."""
    notes = []
    used = fit.setting(problem).mdp.discount
    if fit.discount != used:
        notes.append(f"The fit was made at discount {fit.discount:g}, but the folder has {used:g}.")
    elif fit.discount_interval:
        notes.append(f"The discount is the fit's estimate, {fit.discount:g}.")
    if horizon is None and fit.states != problem.mdp.states:
        notes.append("The fit was made on other states. If it had a horizon, give --horizon.")
    return notes
