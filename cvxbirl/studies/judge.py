"""Runs methods on the training trajectories of one split, and scores them on the rest."""

import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cvxbirl.errors import CvxbirlError, InputError
from cvxbirl.fitting.fit import fit
from cvxbirl.model.fingerprint import fingerprint, model_fingerprint
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.model.rewards import pair_reward
from cvxbirl.numerics.arrays import NONE, Array
from cvxbirl.numerics.threads import one_thread
from cvxbirl.results.fit import Fit
from cvxbirl.results.mixture import Mixture
from cvxbirl.studies.blocks import blocks
from cvxbirl.studies.entrants import (
    Entrant,
    Frequencies,
    Policy,
    PolicyAndReward,
    PolicyEntrant,
    RandomActions,
    RewardEntrant,
)
from cvxbirl.studies.lineup import REFERENCE, Fitted, Method, Reference, needs_policy, origin
from cvxbirl.studies.scorecard import Scorecard
from cvxbirl.studies.splits import Split, scored_decisions, training_problem
from cvxbirl.studies.training_model import in_training_model
from cvxbirl.studies.transfer import Transfer

Row: TypeAlias = dict[str, float | bool | str | None]


@dataclass(eq=False)
class Entry:
    """One method's attempt, and its row of the table."""

    card: Scorecard
    row: Row = field(default_factory=dict)
    entrant: Entrant | None = None  # None once it has failed
    fit: Fit | None = None
    reward: Array | None = None  # (S, A)
    policy: Policy | None = None  # if it acts by that, and not by a reward
    transferred: Entrant | None = None  # its answer in the other problem, if that carries over

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Make an error in this scope the row's own, and take the entry out of the running."""
        try:
            yield
        except Exception as error:  # a user's method may fail in any way, and the others still run
            kind = "" if isinstance(error, CvxbirlError) else f"{type(error).__name__}: "
            self.row["error"] = f"{kind}{error}"
            self.entrant = None


class Judge:
    """`training` is all that a method sees: no true reward, and no held-out trajectory.

    If the model was estimated, all planning is in the one that the training trajectories give.
    """

    def __init__(
        self, problem: Problem, split: Split, truth: ArrayLike | None, target: Problem | None = None
    ) -> None:
        problem = in_training_model(problem, split)
        self.problem = problem
        self.split = split
        self.transfer = None if target is None else Transfer(problem, target)
        self.truth = None if truth is None else pair_reward(problem.mdp, truth)
        self.training = training_problem(problem, split)
        self.scored = scored_decisions(problem, split)

    def enter(self, method: Method | Reference) -> Entry:
        """Run a method. If it fails, the reason becomes its row's `error`."""
        entry = Entry(Scorecard(len(self.split.testing)))
        if isinstance(method, Reference):
            self._enter_reference(entry, method)
            return entry
        entry.row["origin"] = "yours" if callable(method) else origin(method)
        with entry.recording_failure():
            begin = time.perf_counter()
            try:
                answer = method(self.training) if callable(method) else self._fit(method)
            finally:
                entry.row["seconds"] = time.perf_counter() - begin
            kind = self._accept(entry, answer)
            entry.transferred = self._transferred(answer)
            if callable(method):
                entry.row["origin"] = f"your {kind}"
        return entry

    @one_thread
    def score(self, entries: Iterable[Entry]) -> None:
        """Fill in the entries' rows, in one pass over the blocks of goals."""
        entries = list(entries)
        forecast = bool(self.split.testing.any())
        if not any(entry.entrant for entry in entries):
            return
        for block in blocks(self.problem, self.split):
            truth = None if self.truth is None else block.under(self.truth)
            if truth is not None:
                _ = truth.best  # a truth with no finite values is no method's failure
            for entry in entries:
                if entry.entrant is not None:
                    with entry.recording_failure():
                        entry.card.add(block, entry.entrant.respond(block, forecast), truth)
        for entry in entries:
            if entry.entrant is not None:
                entry.row |= entry.card.scores()
                entry.row.setdefault("degenerate", entry.card.all_tied)
        if self.transfer is not None:
            moved = {entry: entry.transferred for entry in entries if entry.entrant}
            entrants = {entry: entrant for entry, entrant in moved.items() if entrant}
            for entry, regret in zip(entrants, self.transfer.regrets([*entrants.values()])):
                entry.row["transfer_regret"] = float(regret)

    def _transferred(self, answer: object) -> Entrant | None:
        """A method's answer as an entrant in the other problem, if there is one and it can go."""
        if self.transfer is None:
            return None
        if isinstance(answer, Policy):
            return self.transfer.of_policy(answer)
        if not isinstance(answer, Fit):
            return self.transfer.of_reward(answer)
        if self._carries_its_weights(answer):
            return self.transfer.of_weights(answer.weights, answer.feature_names)
        return self.transfer.of_fit(answer)

    def _enter_reference(self, entry: Entry, reference: Reference) -> None:
        """Give a reference row its entrant, here and in the other problem."""
        entry.row["origin"] = REFERENCE
        if reference is Reference.TRUTH and self.truth is not None:
            entry.entrant = RewardEntrant(self.truth)
            entry.reward = self.truth
            if self.transfer is not None:
                entry.transferred = RewardEntrant(self.transfer.truth)
        elif reference is Reference.RANDOM:
            entry.entrant = RandomActions()
            entry.transferred = entry.entrant
        elif reference is Reference.FREQUENCIES:
            entry.entrant = Frequencies()
            if self.transfer is not None and not self.problem.has_goals:
                counts = next(blocks(self.problem, self.split)).counts
                frequencies = Policy(Frequencies.policy(self.problem.mdp, counts))
                entry.transferred = self.transfer.of_policy(frequencies)

    def _fit(self, method: Fitted) -> Fit:
        problem = self.training
        if needs_policy(method):
            problem = problem.replace(policy=self.problem.policy)
        return fit(problem, method, progress=False)

    def _accept(self, entry: Entry, answer: object) -> str:
        """Take a method's answer into its entry, and say what kind of answer it is."""
        mdp = self.problem.mdp
        if isinstance(answer, Policy):
            entry.entrant = PolicyEntrant(answer)
            entry.policy = answer
            return "policy"
        if isinstance(answer, Mixture):
            raise InputError(
                "A mixture has no one reward or policy. Return one of its `fits`, or judge it by "
                "its own `score` on held-out trajectories."
            )
        if not isinstance(answer, Fit):
            entry.reward = pair_reward(mdp, answer)
            entry.entrant = RewardEntrant(entry.reward)
            _warn_if_probabilities(mdp, entry.reward)
            return "reward"
        if len(answer.states) != mdp.n_states:
            raise InputError(
                "The fit has other states than the problem. Call with_horizon, with_history or "
                "stack first, and compare methods on the result."
            )
        entry.fit = answer
        carried = self._carries_its_weights(answer)
        entry.reward = (
            answer.setting(self.problem).reward if carried else pair_reward(mdp, answer.reward)
        )
        entry.entrant = RewardEntrant(entry.reward)
        if not carried and (answer.answers_with_policy or answer.discount != mdp.discount):
            policy = Policy(partial(_fitted_policy, answer, mdp))
            entry.entrant = PolicyAndReward(policy, entry.reward, answer.answers_with_policy)
            entry.policy = policy if answer.answers_with_policy else None
        entry.row |= {"guarantee": answer.guarantee, "degenerate": answer.degenerate}
        entry.row["own_log_likelihood"] = self._own_score(answer, carried)
        return "fit"

    def _carries_its_weights(self, result: Fit) -> bool:
        """Whether the fit is from another world, so that only its weights mean anything here.

        A user's method may also change the features or the model, and then its own reward counts.
        The two are told apart by the expert, who in that case is this problem's.
        """
        mdp = self.problem.mdp
        own = result.problem
        if own is self.training or result.record.problem_sha256 == fingerprint(self.training):
            return False
        if own is not None and _same_expert(own, self.problem):
            return False
        same_model = result.record.model_sha256 == model_fingerprint(mdp)
        if set(result.feature_names) == set(self.problem.feature_names):
            return not (
                same_model and np.allclose(result.setting(self.problem).reward, result.reward)
            )
        if not same_model:
            raise InputError(
                "The fit is of another model and expert, and its features have other names, so "
                "nothing carries over. Give both problems features of the same names, or return "
                "the fit's `reward` if that table holds here."
            )
        return False

    def _own_score(self, result: Fit, carried: bool) -> float | None:
        """In the fit's own model, since a user's method may have changed the features."""
        demos = self.problem.demos
        if demos is None or not (carried or result.expert.problem) or not self.split.testing.any():
            return None
        held_out = demos.replace(weights=self.split.testing.copy())
        held_out = held_out.where(self.scored & (held_out.copies > 0))
        if self.problem.allow_impossible:  # only the choices are scored
            held_out = held_out.replace(next_state=np.full(len(held_out.state), NONE))
        if carried:
            return result.score(self.problem.replace(demos=held_out, preferences=None))
        return result.score(held_out)


def _same_expert(fitted: Problem, problem: Problem) -> bool:
    """Whether all that one problem holds of its expert comes from the other."""
    if fitted.demos is None or problem.demos is None:
        return fitted.demos is problem.demos and np.array_equal(fitted.policy, problem.policy)  # type: ignore[arg-type]
    known = {rows.tobytes() for rows in problem.demos.trajectories}
    return all(rows.tobytes() in known for rows in fitted.demos.trajectories)


def _fitted_policy(result: Fit, mdp: MDP, goal: int | None) -> Array:
    """The fit's policy for a goal, in its own model if it holds one and otherwise in this."""
    if goal is None:
        return result.policy
    return result.predict(result.expert.problem or mdp, goal)


def _warn_if_probabilities(mdp: MDP, reward: Array) -> None:
    """A policy that was returned as a plain array would be scored as a reward."""
    rows = reward[~mdp.ends]
    if (rows >= 0).all() and np.allclose(rows.sum(axis=1), 1) and np.ptp(rows, axis=1).any():
        warnings.warn(
            "A method returned a plain array whose rows are probabilities, and it is scored as a "
            "reward. If it is a policy, return cvxbirl.Policy(array). If it is a reward, doubling "
            "it changes no score and ends this warning.",
            stacklevel=2,
        )
