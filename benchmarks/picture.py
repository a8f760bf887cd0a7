"""Redraw the README's picture, docs/gridworld.png."""

from pathlib import Path

from matplotlib.figure import Figure

import cvxbirl as cb

problem = cb.worlds.demonstrate(cb.worlds.gridworld(rng=3), expert="soft")
fit = cb.fit(problem, "causal-maxent")
figure = Figure((8, 3.4), layout="constrained")
panels = {"True reward": problem.reward, "Recovered from 200 noisy walks": fit.reward}
for ax, (title, reward) in zip(figure.subplots(1, 2), panels.items()):
    cb.plots.grid(problem.mdp, reward, cb.plan(problem.mdp, reward).policy, ax=ax)
    ax.set_title(title)
figure.savefig(Path(__file__).parent.parent / "docs" / "gridworld.png", dpi=100)
