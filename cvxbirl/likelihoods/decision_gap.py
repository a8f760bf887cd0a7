"""The slack of the demonstrated decisions: the likelihood of `ng-russell` and `max-margin`.

With V a variable and δ(s,a) = V(s) - R(s,a) - γ T(s,a)·V, the program is

    maximise  -Σ count·(δ - loss)   subject to   δ >= loss,   lead >= floor,   and a pin.

`lead` is the demonstrated actions' mean advantage under the uniformly random policy. Without its
floor, V could rise in unvisited states and meet the pin or the margin alone, with R = 0.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, UnexplainedError
from cvxbirl.likelihoods.base import Likelihood
from cvxbirl.likelihoods.convex_form import Audit, Bordered, Program
from cvxbirl.model.policies import pooled
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise import interior
from cvxbirl.optimise.density import LogDensity
from cvxbirl.optimise.lazy import cp
from cvxbirl.optimise.master import Plane
from cvxbirl.optimise.solvers import solved
from cvxbirl.planning.hard import optimise, q_values
from cvxbirl.planning.linear import Resolvent
from cvxbirl.planning.width import is_narrow
from cvxbirl.regions.optimality import slack_matrix

FEASIBLE = 1e-7


@dataclass(frozen=True)
class DecisionGap(Likelihood):
    """Minus the summed slack of the demonstrated decisions. `scale` sets the reward's size.

    "pin": a random action at the demonstrated decisions has a mean slack of at least 1.
    "margin": in a visited state, an action's slack is at least 1 - count / the largest count.
    """

    scale: str = "pin"

    def __post_init__(self) -> None:
        if self.scale not in ("pin", "margin"):
            raise InputError(f'DecisionGap: scale must be "pin" or "margin", not {self.scale!r}.')

    def objective(self, problem: Problem, cache: bool = True) -> "_Slack":
        return _Slack(problem, self.scale == "pin")


class _Slack(Bordered):
    """The program as: minimise cost·x + constant, with rows·x >= floors, for x = (V, w)."""

    loop_cost = 2.0

    def __init__(self, problem: Problem, pinned: bool) -> None:
        self.problem, self.task = problem, problem.stacked
        mdp, features, counts = self.task.mdp, self.task.features, self.task.counts
        chance = counts.sum(axis=1, keepdims=True) * mdp.uniform_policy
        excess = (counts - chance) / counts.sum()
        loss = np.zeros(mdp.shape) if pinned else _loss(self.task)
        floor = 0.5 if pinned else -np.vdot(excess, loss)
        self.lead = _lead(self.task, excess)
        if not self.lead.any() or floor < 1e-12:
            raise UnexplainedError(
                "The features cannot explain the data: under any weights, the demonstrated actions "
                "do no better than random ones. Add a feature that tells them apart."
            )
        pairs = np.flatnonzero(mdp.available)
        self.slacks = sp.hstack([slack_matrix(mdp), -features.matrix], format="csr")[pairs]
        self.counts, self.loss = counts.ravel()[pairs], loss.ravel()[pairs]
        self.firsts = np.flatnonzero(np.diff(pairs // mdp.n_actions, prepend=-1))
        self.n_values = self.slacks.shape[1] - len(features)
        # Summed over decisions, not averaged: solvers lose accuracy on small shares.
        rows = [np.append(np.zeros(self.n_values), self.lead) * counts.sum()]
        rows += [chance.ravel()[pairs] @ self.slacks] if pinned else []
        self.scale_rows = np.array(rows)
        self.scale_floors = counts.sum() * np.array([floor, 1])[: len(rows)]
        self.cost = self.counts @ self.slacks
        self.reward_size = max(1, floor / np.abs(self.lead / features.sizes).sum())

    def check_prior(self, prior: LogDensity) -> None:
        ends = np.where(self.lead > 0, prior.high, np.where(self.lead < 0, prior.low, 0))
        if self.lead @ ends < self.scale_floors[0] / self.counts.sum():
            raise UnexplainedError(
                "The features cannot explain the data with any weights that the prior allows: the "
                "demonstrated actions do not beat random ones by enough. Widen its bounds."
            )

    def unit(self, prior: LogDensity) -> Array:
        unit = self.reward_size / self.task.features.sizes
        return np.maximum(unit, np.abs(np.clip(0, prior.low, prior.high)))

    def program(self, unit: Array, step: Any) -> Program:
        values = cp.Variable(self.n_values)
        x = cp.hstack([self.reward_size * values, cp.multiply(unit, step)])
        constraints = [self.slacks @ x >= self.loss, self.scale_rows @ x >= self.scale_floors]

        def audit(weights: Array) -> Audit | None:
            duals = np.concatenate([np.ravel(rows.dual_value) for rows in constraints])
            return self._audit(self.reward_size * solved(values), duals, weights)

        return Program(self.counts @ self.loss - self.cost @ x, 1, constraints, audit)

    def iterates(
        self, prior: LogDensity, limit: int, tick: Callable[[float, float], None]
    ) -> Iterator[tuple[Array, Callable[[Array], Audit | None]]]:
        unit = self.unit(prior)
        scale = np.append(np.full(self.n_values, self.reward_size), unit)
        stretch = sp.diags_array(scale)
        own = sp.eye_array(len(scale), format="csr")[self.n_values :]
        # The interior must not be empty, so a fixed weight gets a sliver of room.
        sliver = 1e-9 * (prior.low == prior.high)
        bounds = np.append(prior.low / unit - sliver, -prior.high / unit - sliver)
        box = sp.vstack([own, -own], format="csr")[np.isfinite(bounds)]
        per_decision = 1 / np.sqrt(self.counts.sum())
        program = interior.BorderedProgram(
            scale * (self.cost - prior.gradient(0 * unit) @ own),
            (stretch @ own.T @ prior.precision @ own @ stretch).tocsr(),
            sp.vstack([box, self.slacks @ stretch], format="csr"),
            self.scale_rows * scale * per_decision,
            np.concatenate(
                [bounds[np.isfinite(bounds)], self.loss, self.scale_floors * per_decision]
            ),
            len(unit) if len(unit) <= 200 else 0,
            not is_narrow(self.task.mdp),
        )
        for x, duals, complementarity in interior.iterates(program, limit):
            values, weights = np.split(scale * x, [self.n_values])
            value = self.counts @ self.loss - self.cost @ (scale * x) + prior.value(weights)
            tick(value, complementarity)
            if complementarity < 1e-6 * max(abs(value), 1e-3):
                duals = duals[box.shape[0] :].copy()
                duals[len(self.loss) :] *= per_decision
                yield prior.project(weights), partial(self._audit, values, duals)

    def details(self, weights: Array) -> dict[str, float]:
        """V may exceed V*, so the program is a relaxation: give the slack under V* as well."""
        mdp, counts = self.task.mdp, self.task.counts
        reward = self.task.features.reward(weights)
        values = optimise(mdp, reward, 1e-9 * np.abs(reward).max())[0]
        slack = (values[:, None] - q_values(mdp, reward, values))[counts > 0].clip(0)
        return {"mean_slack": float(counts[counts > 0] @ slack / counts.sum())}

    def _audit(self, values: Array, duals: Array, weights: Array) -> Audit | None:
        x = np.append(values, weights)
        # Solvers leave traces of violation. Raising V where they are removes them.
        for _ in range(100):
            room = self.slacks @ x - self.loss
            violation = max(0, -room.min())
            if violation <= 1e-13 * self.reward_size:
                break
            x[: self.n_values] -= np.minimum(np.minimum.reduceat(room, self.firsts), 0)
        shortfall = (1 - self.scale_rows @ x / self.scale_floors).max()
        if not max(violation / self.reward_size, shortfall) <= FEASIBLE:
            return None
        # Weak duality. What the multipliers leave unbalanced in V is charged at V's own size,
        # its level and its variation apart, since near discount 1 the level dwarfs the rest.
        on_slacks, on_scale = np.split(duals.clip(0), [len(room)])
        left = on_slacks @ self.slacks + on_scale @ self.scale_rows - self.cost
        unbalanced, slope = np.split(left, [self.n_values])
        level = np.median(values)
        charge = abs(unbalanced.sum() * level) + np.abs(unbalanced) @ np.abs(values - level)
        height = (self.counts - on_slacks) @ self.loss - on_scale @ self.scale_floors + charge
        # Raising V everywhere clears what violation remains, and adds as much to each slack.
        return Audit(-float(self.counts @ (room + violation)), Plane(float(height), slope))


def _loss(problem: Problem) -> Array:
    counts = pooled(problem.counts, problem.features.twins)
    most = counts.max(axis=1, keepdims=True)
    return (most - counts) / np.where(most > 0, most, 1) * problem.mdp.available


def _lead(problem: Problem, excess: Array) -> Array:
    """The gradient of Σ excess·Q under the uniformly random policy, with rounding set to zero."""
    mdp, features = problem.mdp, problem.features
    slope = Resolvent(mdp, mdp.uniform_policy).pull_back(excess)
    lead = features.totals(slope)
    noise = 1e-11 * (1 + np.abs(slope).sum()) * features.sizes
    return np.where(np.abs(lead) > noise, lead, 0)
