"""What intervals and stored fits cost. Each function measures one draw, from the seed `rng`."""

import tempfile
from pathlib import Path

import shapes
from cliffs import command, cpu_seconds

import cvxbirl as cb


def _seconds(call):
    begin = cpu_seconds()
    call()
    return cpu_seconds() - begin


def _problem(shape, states, weights, rng):
    world = shapes.world(shape, states, weights, rng)
    return cb.worlds.demonstrate(world, 200, 50, "soft", rng=rng)


def forecast_command(states=1000, *, rng):
    """The command `forecast` on a 3-D grid, with 10 weights and with 12."""
    seconds = {}
    for weights in 10, 12:
        problem = _problem("3-D grid", states, weights, rng)
        change = f"{problem.feature_names[0]}*=0.5"
        with tempfile.TemporaryDirectory() as folder:
            cb.save(problem, folder)
            begin = cpu_seconds()
            command("forecast", folder, "--weight", change)
            seconds[weights] = cpu_seconds() - begin
    figures = {f"seconds, {weights} weights": own for weights, own in seconds.items()}
    return figures | {"ratio": seconds[10] / seconds[12]}


def effect(shape="tree", states=100, *, rng):
    """The table of `Fit.effect`, against one forecast of the same figures and against the fit."""
    problem = _problem(shape, states, shapes.WEIGHTS, rng)
    fit = cb.fit(problem, "causal-maxent")
    fit.forecast().table()
    seconds = _seconds(fit.effect(scale={fit.feature_names[0]: 0.5}).table)
    return {
        "seconds": seconds,
        "forecasts": seconds / _seconds(lambda: fit.forecast().table_columns()),
        "fits": seconds / _seconds(lambda: cb.fit(problem, "causal-maxent")),
    }


def stored_fit(states=100_000, *, rng):
    """Saving and loading fit.json, on a queue."""
    fit = cb.fit(_problem("queue", states, shapes.WEIGHTS, rng), "causal-maxent", restarts=0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fit.json"
        return {
            "seconds to save": _seconds(lambda: fit.save(path)),
            "seconds to load": _seconds(lambda: cb.load_fit(path)),
            "MB": path.stat().st_size / 1e6,
        }
