"""Pictures of one fit."""

import itertools
from functools import cache

import numpy as np
from matplotlib.collections import PolyCollection
from numpy.typing import ArrayLike

from cvxbirl.errors import InputError, UnboundedError
from cvxbirl.model.checks import floats
from cvxbirl.model.features import Features
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array, shares, top_indices
from cvxbirl.planning.gradients import Planner
from cvxbirl.results.fit import Fit
from cvxbirl.studies.plots.canvas import GUIDE, Axes, Figure, axes_or_new, figure_of, text

MAX_WEIGHTS = 25  # more rows could not be read
MAX_DOTS = 2000  # for each action: the most visited states
MAX_LEGEND = 10  # actions; after that matplotlib's colours repeat
MAX_REGION_STATES = 2000  # each ray costs a plan
RAYS = 720  # half a degree apart
STRIDES = 48, 16, 4  # so many rays are skipped if the two around them agree; each divides RAYS
MARGIN = 1.25  # how far the axes reach beyond the optimiser's path
NEGLIGIBLE_REWARD = 1e-6  # a path that stays below this gives the axes no scale


def weights(fit: Fit, ax: Axes | None = None) -> Figure:
    """Draw the 25 largest weights, with 95% intervals where they have standard errors."""
    shown = top_indices(np.abs(fit.weights), MAX_WEIGHTS)
    ax = axes_or_new(ax, (4.2, 1.6 + 0.16 * len(shown)))
    table = fit.table().iloc[shown]
    rows = np.arange(len(shown))
    known = np.isfinite(table["standard_error"])
    ax.axvline(0, color=GUIDE, linewidth=0.8)
    ax.plot(table["weight"], rows, "o", markersize=4)
    ax.hlines(rows[known], table["low"][known], table["high"][known])
    ax.set_yticks(rows, [text(fit.feature_names[k]) for k in shown])
    title = "weight, with 95% interval" if known.any() else "weight"
    if len(shown) < len(fit.weights):
        title += f" (the {MAX_WEIGHTS} largest)"
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel=title)
    return figure_of(ax)


def frequencies(fit: Fit, problem: Problem, ax: Axes | None = None) -> Figure:
    """Draw predicted against observed frequencies of the actions.

    A dot is an action in one state, and its area shows how often that state was visited.
    """
    ax = axes_or_new(ax, (4.2, 3.6))
    mdp = problem.mdp
    visits = problem.counts.sum(axis=1)
    observed = shares(problem.counts)
    predicted = shares(_expected_counts(fit, problem))
    states = np.argsort(-visits, kind="stable")[: min(MAX_DOTS, np.count_nonzero(visits))]
    areas = 4 + 80 * visits / visits.max()
    dots = []
    for action in range(mdp.n_actions):
        used = states[mdp.available[states, action]]
        x = observed[used, action]
        y = predicted[used, action]
        dots.append(ax.scatter(x, y, areas[used], alpha=0.5, linewidths=0))
    ax.axline((0, 0), slope=1, color=GUIDE, linewidth=0.8, zorder=0)
    ax.set(xlabel="observed frequency", ylabel="predicted probability")
    ax.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
    if mdp.n_actions <= MAX_LEGEND:
        ax.legend(dots, map(text, mdp.actions), fontsize="small")
    return figure_of(ax)


def _expected_counts(fit: Fit, problem: Problem) -> Array:
    """The demonstrated visits to each state, shared out as the fit predicts, (S, A)."""
    demos = problem.demos
    if demos is None or not problem.has_goals:
        return fit.policy * problem.counts.sum(axis=1, keepdims=True)
    expected = np.zeros(problem.mdp.shape)
    copies = demos.copies
    for rows, behaviour in fit.setting(problem).by_goal(demos):
        visits = np.bincount(demos.state[rows], copies[rows], problem.mdp.n_states)
        expected += visits[:, None] * behaviour.policy
    return expected


def regions(
    problem: Problem, fit: Fit | None = None, reach: ArrayLike | None = None, ax: Axes | None = None
) -> Figure:
    """Draw the optimality regions of a two-feature problem, and a fit's path across them.

    Args:
        problem: with two features, and up to 2,000 states.
        fit: the fit whose path is drawn.
        reach: the half-width of each axis. By default, enough for the path.
        ax: the axes to draw on.
    """
    features = problem.features
    if len(features) != 2 or problem.mdp.n_states > MAX_REGION_STATES:
        raise InputError(
            f"Regions can be drawn for two features and up to {MAX_REGION_STATES:,} states."
        )
    if reach is None:
        seen = np.zeros(2) if fit is None else MARGIN * np.abs(fit.path).max(axis=0)
        reach = np.where(seen * features.sizes > NEGLIGIBLE_REWARD, seen, 1 / features.sizes)
    width, height = np.broadcast_to(floats(reach, "reach"), 2)
    ax = axes_or_new(ax, (4.2, 3.8))
    _fill_regions(ax, features, 2 * np.array([width, height]))
    if fit is not None:
        ax.plot(*fit.path.T, "k.-", linewidth=1)
        ax.plot(*fit.weights, "k*", markersize=12)
    ax.set(xlim=(-width, width), ylim=(-height, height))
    ax.set(xlabel=text(features.names[0]), ylabel=text(features.names[1]))
    return figure_of(ax)


def _fill_regions(ax: Axes, features: Features, radii: Array) -> None:
    """Regions are cones, so a fan of rays finds them. Where values are infinite it stays white."""
    angles = np.linspace(0, 2 * np.pi, RAYS + 1)
    planner = Planner(features)
    rays = radii * np.column_stack([np.cos(angles), np.sin(angles)])

    @cache
    def planned(ray: int) -> bytes | None:
        try:
            return planner(features.reward(rays[ray : ray + 2].mean(axis=0)))[1].policy.tobytes()
        except UnboundedError:
            return None

    def policy_after(ray: int) -> bytes | None:
        # A region is convex, so it holds all the rays between two of its own.
        for stride in STRIDES:
            before = ray - ray % stride
            policy = planned(before)
            if policy and policy == planned((before + stride) % RAYS):
                return policy
        return planned(ray)

    cones = []
    colours = []
    for number, (policy, run) in enumerate(itertools.groupby(range(RAYS), policy_after)):
        members = list(run)
        cones.append(np.vstack([[0, 0], rays[members[0] : members[-1] + 2]]))
        colours.append(f"C{number}" if policy else "white")
    ax.add_collection(PolyCollection(cones, facecolors=colours, alpha=0.3, linewidths=0))
