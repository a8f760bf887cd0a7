"""Redraw docs/reward-sets.png: the machine's costs that fit a policy, and that fit noisy data."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import HalfspaceIntersection

import cvxbirl as cb

SIDES = 180  # of the half circle in which each set's extent is measured


def outline(rewards, inside):
    """A convex set's corners in order, from its range in many directions."""
    angles = np.linspace(0, np.pi, SIDES, endpoint=False)
    normals = np.column_stack([np.cos(angles), np.sin(angles)])
    low, high = np.transpose([rewards.range_of(normal) for normal in normals])
    sides = np.vstack([np.column_stack([normals, -high]), np.column_stack([-normals, low])])
    corners = HalfspaceIntersection(sides, inside).intersections
    return corners[np.argsort(np.arctan2(*(corners - inside).T))].T


world = cb.worlds.machine_replacement()
truth = np.linalg.lstsq(world.features.matrix.toarray(), world.reward.ravel())[0]
policy, prior = cb.plan(world.mdp, world.reward).policy, cb.priors.Box(0, [10, 5])
noisy = cb.worlds.demonstrate(world, expert="soft")

figure = Figure((8, 3.4), layout="constrained")
left, right = figure.subplots(1, 2, sharey=True)
left.fill(*outline(cb.RewardSet(world.mdp, policy, world.features, prior), truth), color="#2171b5")
left.set(title="Costs that make a policy optimal", ylabel="upkeep cost")
for slack, colour in ((3, "#c6dbef"), (2, "#6baed6"), (1, "#2171b5")):
    corners = outline(cb.RewardSet.near(noisy, slack, prior), truth / 20)
    right.fill(*corners, color=colour, label=f"slack {slack}")
right.set(title="Costs that fit a noisy expert")
for ax in (left, right):
    ax.plot(*truth, "o", color="#d95f02", label="true costs")
    ax.set(xlabel="replacement cost", xlim=(0, 10), ylim=(0, 5))
    ax.legend(loc="upper left")
figure.savefig(Path(__file__).parent.parent / "docs" / "reward-sets.png", dpi=100)
