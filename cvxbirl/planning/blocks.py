"""Planning at discount 1, one strongly connected block of states at a time.

A block's values depend only on those of the blocks that it leads to. So the blocks are solved from
the last to the first: a state that cannot recur by one backup, and any other block by policy
iteration on its own states. The models of protocols and queues, and road networks, have policies
with few loops, and take a few passes over their transitions.

This gives up where a policy's equations fill in, as on a slippery grid, and on anything unusual: a
loop that gains, or an episode too long for double precision. Policy iteration on the whole model
then solves it, or says what is wrong.
"""

from dataclasses import dataclass

import numpy as np

from cvxbirl.model.mdp import MDP
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.evaluation import MAX_STEPS
from cvxbirl.planning.width import once_per_model

# For each transition of the model: the most entries in one component's eliminated equations, the
# most operations in one evaluation of a block, and the most in all.
MAX_FILL = 4
MAX_EVALUATION = 20
MAX_WORK = 200


@dataclass
class Blocks:
    """A model's strongly connected blocks.

    Attributes:
        order: the states, block by block, each block after all those that it leads to.
        cuts: where each block starts in `order`, and then where the last ends.
        stays: (S,), true where some action may leave the state as it is.
        suit: false once a solve has found them too dense or too slow.
    """

    order: Array
    cuts: Array
    stays: Array
    suit: bool = True

    @property
    def largest(self) -> int:
        """The most states in one block."""
        return int(np.diff(self.cuts).max())

    @property
    def acyclic(self) -> bool:
        """Whether no state can occur twice, so that every policy ends."""
        return len(self.cuts) > len(self.order) and not self.stays.any()


@once_per_model
def blocks_of(mdp: MDP) -> Blocks:
    """The model's blocks, by Tarjan's search."""
    from cvxbirl.numerics.compiling import raw
    from cvxbirl.planning import block_kernels as loops

    size = mdp.n_states
    bounds = mdp.transitions.indptr[:: mdp.n_actions]  # a state's entries lie together
    search = loops.Search.of(size)
    search.low[:size] = bounds[:-1]
    search.high[:size] = bounds[1:]
    search.number[:] = loops.UNSEEN
    # Later states tend to be nearer the end, and roots in this order read memory in sequence.
    roots = np.arange(size - 1, -1, -1, dtype=np.int32)
    count = loops.components(raw(mdp.transitions)[1], roots, search)
    owners = np.repeat(roots[::-1], np.diff(bounds))
    stays = np.zeros(size, bool)
    stays[owners[owners == mdp.transitions.indices]] = True
    return Blocks(search.order[:size].copy(), search.cuts[: count + 1].copy(), stays)


def solve_by_blocks(
    mdp: MDP, reward: Array, policy: Array | None, margin: tuple[float, float]
) -> tuple[Array, Array] | None:
    """The values and actions of the best policy that ends, or None if this way gives up.

    Args:
        reward: (S, A), with minus infinity for a pair that may not be used.
        policy: (S,) actions that end, to start from. They are left unchanged.
        margin: an action is left only for a gain above this share of the value of |reward|, plus
            this much.
    """
    from cvxbirl.numerics.compiling import raw
    from cvxbirl.planning import block_kernels as loops

    blocks = blocks_of(mdp)
    if not blocks.suit:
        return None
    size = mdp.n_states
    entries = mdp.transitions.nnz
    largest = blocks.largest
    actions = np.zeros(size, np.int64) if policy is None else policy.astype(np.int64)
    totals = np.zeros((size, loops.LEAVING))
    search = loops.Search.of(size)
    search.number[:] = loops.DONE
    outcome = loops.solve_blocks(
        raw(mdp.transitions),
        np.require(reward, float, ["C", "W"]),
        (blocks.order, blocks.cuts, blocks.stays),
        actions,
        policy is not None,
        totals,
        search,
        loops.Elimination.of(size, largest, min(largest**2, MAX_FILL * entries)),
        margin,
        (MAX_EVALUATION * entries, MAX_WORK * entries),
    )
    if outcome in (loops.TOO_DENSE, loops.TOO_SLOW):
        blocks.suit = False
    values = totals[:, loops.VALUE].copy()
    is_accurate = totals[:, loops.STEPS].max() < MAX_STEPS and np.isfinite(values).all()
    return (values, actions) if outcome == loops.SOLVED and is_accurate else None
