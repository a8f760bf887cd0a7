"""Which policies count at discount 1, and the exact model in which all of them end.

See model/endless.py. Its action stop stands for every policy that never ends only if each loop
with a reward loses, so that is proved here too.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import SolverError, UnboundedError
from cvxbirl.model import endless, graph
from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array, first, row_maxima
from cvxbirl.planning.hard import best_total
from cvxbirl.planning.loops import CANCELS, cancelling_loop
from cvxbirl.proofs.bracket import Bracket
from cvxbirl.proofs.exact import ExactPolicy, ExactRows
from cvxbirl.proofs.rational import Budget
from cvxbirl.proofs.regret import best_policy, settled_regret


class LosingLoops(NamedTuple):
    """The evidence that every loop with a reward loses."""

    rank: Array  # a pair in a loop keeps its state's rank, and any other pair may lower it
    potential: tuple[Array, int]  # above R + T·potential in a loop, strictly if R is not 0


@dataclass(frozen=True, eq=False)
class Reading:
    """A model, read as its `endless` says."""

    stated: ExactRows
    model: ExactRows  # with the action stop, if any pair is staying
    staying: Array  # (S, A)
    loops: LosingLoops | None

    @classmethod
    def of(cls, stated: ExactRows, budget: Budget) -> "Reading":
        mdp = stated.mdp
        if not endless.may_stay(mdp):
            return cls(stated, stated, np.zeros(mdp.shape, bool), None)
        staying = endless.staying_pairs(mdp, stated.on_pairs(stated.paid == 0))
        loops = _losing_loops(stated, budget)
        if not staying.any():
            return cls(stated, stated, staying, loops)
        if mdp.endless is None and (stated.paid < 0).any():
            best_total(mdp, stated.on_pairs(stated.rewards()))  # refuses if the readings differ
        return cls(stated, stated.with_stop(row_maxima(staying)), staying, loops)

    @property
    def mdp(self) -> MDP:
        return self.stated.mdp

    @property
    def endless(self) -> str | None:
        """The reading that a proof is about. Below discount 1 there is only one."""
        if self.mdp.discount < 1:
            return None
        return "allowed" if endless.may_stay(self.mdp) else "forbidden"

    def policy(self, given: Array) -> Array:
        """The same policy in `model`: it stops wherever it would stay for ever for nothing."""
        if self.model is self.stated:
            return given
        return endless.stopped(given, endless.resting(self.mdp, given, self.staying))

    def without_stop(self, policy: Array) -> Array:
        """An (S, A) policy of `model` in the model as stated: it stays where it would stop."""
        if self.model is self.stated:
            return policy
        stated = policy[:, :-1].copy()
        stops = np.flatnonzero(policy[:, -1])
        stated[stops, self.staying[stops].argmax(axis=1)] = 1
        return stated


def _losing_loops(stated: ExactRows, budget: Budget) -> LosingLoops | None:
    """None if every pair with a positive reward may end the episode, which needs no evidence."""
    mdp = stated.mdp
    paying = stated.on_pairs(stated.paid > 0)
    if not (paying & (mdp.transitions @ mdp.ends == 0).reshape(mdp.shape)).any():
        return None
    loops, component = graph.end_components(mdp.transitions, mdp.available)
    doubtful = np.isin(component, component[(paying & loops).any(axis=1)])
    potential = np.zeros(mdp.n_states, object), 1  # which serves where no reward is positive
    if doubtful.any():
        potential = _potential(stated, loops & doubtful[:, None], budget)
    return LosingLoops(_ranks(mdp, loops, component), potential)


def _ranks(mdp: MDP, loops: Array, component: Array) -> Array:
    """With each end component as one state no loop is left, so every policy must come to an end."""
    leaving = np.flatnonzero(mdp.available & ~loops)
    moves = mdp.transitions[leaving]
    merged = sp.csr_array((moves.data, component[moves.indices], moves.indptr), shape=moves.shape)
    order = graph.forced_order(component[leaving // mdp.n_actions], merged)
    return (1 + np.argsort(order))[component] * ~mdp.ends


def _potential(stated: ExactRows, loops: Array, budget: Budget) -> tuple[Array, int]:
    """A ceiling on what can be collected in the loops, with each reward raised a little."""
    factor = round(1 / CANCELS)
    within = stated.with_stop(~stated.mdp.ends, loops)
    raised = within.paying(factor * within.paid + np.abs(within.paid))
    try:
        best = Bracket(ExactPolicy(raised, best_policy(raised)))
        found = settled_regret(best, None, budget, lambda regret: regret.ceiling is not None)
    except UnboundedError as error:
        best_policy(stated)  # reports a loop that gains as it stands
        if error.loop is None:
            raise
        raise cancelling_loop(stated.mdp, error.loop.argmax() // raised.mdp.n_actions) from None
    if found.ceiling is None:
        raise SolverError(
            f'It could not be proved that every loop near state "'
            f'{stated.mdp.states[first(row_maxima(loops))]}" loses. Use a discount below 1, or '
            f'count only policies that end with endless="forbidden". {endless.HOW_TO_SAY}'
        )
    return found.ceiling, factor * found.rival.scale
