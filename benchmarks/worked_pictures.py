"""Redraw the pictures of the two worked examples, from the pages' own snippets."""

import contextlib
import re
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import cvxbirl as cb

DOCS = Path(__file__).resolve().parent.parent / "docs"
BLUE, PALE, ORANGE = "#2171b5", "#c6dbef", "#d95f02"


def run(page):
    """The names that a page's snippets define."""
    names, text = {}, (DOCS / page).read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for kind, title, body in re.findall(r'(?ms)^```(\w+)(?: title="(.+?)")?\n(.*?)^```', text):
            if title:
                Path(title).write_text(body, encoding="utf-8")
            elif kind == "python":
                exec(body, names)
    return names


def machine_replacement(fit, buses, demand, **_):
    figure = Figure((8, 3.3), layout="constrained")
    left, right = figure.subplots(1, 2)
    miles, prices = 5 * np.arange(90) + 2.5, np.linspace(2, 13, 45)
    band = fit.interval(lambda w: fit.forecast(weights=w).policy[:, 1])
    left.fill_between(miles, *band, color=PALE, label="95% interval")
    left.plot(miles, fit.policy[:, 1], color=BLUE, label="fitted")
    counts = buses.counts.reshape(-1, 10, 2).sum(axis=1)  # in bins of 50,000 miles
    seen = counts.sum(axis=1) >= 50
    middles = miles.reshape(-1, 10).mean(axis=1)[seen]
    left.plot(middles, counts[seen, 1] / counts[seen].sum(axis=1), "o", color=ORANGE, label="seen")
    left.set(title="Chance of a replacement in a month", xlabel="thousand miles")
    band = fit.interval(lambda w: demand(w, prices))
    right.fill_between(prices, *band, color=PALE, label="95% interval")
    right.plot(prices, demand(fit.weights, prices), color=BLUE, label="forecast")
    right.plot(prices, demand([3], prices), "--", color=ORANGE, label="at the true upkeep")
    right.set(title="Engines a bus a year", xlabel="price of an engine", yscale="log")
    right.set_yticks([0.1, 0.2, 0.5, 1], ["0.1", "0.2", "0.5", "1"])
    left.legend()
    right.legend()
    return figure


def route_choice(roads, before, after, change, spots, links, **_):
    figure = Figure((9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    flows = before.flows.sum(axis=1)
    cb.plots.graph(roads, flows, flows, spots, links=links, label="trips", ax=left)
    cb.plots.graph(
        roads, change, after.flows, spots, links=links, label="change in trips", ax=right
    )
    left.set_title("All bridges open")
    right.set_title("The middle bridge closed")
    return figure


for draw in (machine_replacement, route_choice):
    name = draw.__name__.replace("_", "-")
    draw(**run(f"{name}.md")).savefig(DOCS / f"{name}.png", dpi=100)
