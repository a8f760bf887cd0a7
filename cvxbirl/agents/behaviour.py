"""How an agent turns a reward into a policy: each likelihood assumes one of a few ways."""

from dataclasses import dataclass

from cvxbirl.model.mdp import MDP
from cvxbirl.model.policies import one_hot
from cvxbirl.numerics.arrays import Array
from cvxbirl.planning.hard import optimise, q_values
from cvxbirl.planning.soft import soft_plan, softmax

# A game's fitted policy is mixed. In any other model its agent is optimal.
KINDS = ("optimal", "game", "boltzmann", "soft", "paths")


@dataclass(frozen=True)
class Behaviour:
    kind: str = "optimal"
    parameter: float = 0  # β for "boltzmann", the horizon for "paths"

    def policy(self, mdp: MDP, reward: Array) -> Array:
        """(S, A) probabilities, for an (S, A) reward."""
        if self.kind == "soft":
            return soft_plan(mdp, reward).policy
        if self.kind == "paths":
            from cvxbirl.agents.paths import first_step_q  # loads the compiler

            return softmax_policy(mdp, first_step_q(mdp, reward, int(self.parameter)))
        values, policy, _ = optimise(mdp, reward)
        if self.kind in ("optimal", "game"):
            return one_hot(mdp, policy)
        return softmax_policy(mdp, self.parameter * q_values(mdp, reward, values))


def softmax_policy(mdp: MDP, q: Array) -> Array:
    return softmax(q)[0] * mdp.available
