"""Redraw the manual's small pictures. Each function is named after its file in docs/."""

import runpy
from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

import cvxbirl as cb

DOCS = Path(__file__).parent.parent / "docs"
SIDE = 8  # of the grid


def mistakes() -> Figure:
    """A short-sighted policy, with the decisions that its certificate blames most."""
    world = cb.worlds.gridworld(SIDE, rng=3)
    hasty = cb.plan(world.mdp.replace(discount=0.5), world.reward).policy
    figure = Figure((8, 3.4), layout="constrained")
    panels = {
        "A short-sighted policy": hasty,
        "The best policy": cb.plan(world.mdp, world.reward).policy,
    }
    for ax, (title, policy) in zip(figure.subplots(1, 2), panels.items()):
        certificate = cb.certify(world.mdp, world.reward, policy)
        cb.plots.grid(world.mdp, world.reward, policy, ax=ax)
        ax.set_title(f"{title}\n{certificate.verdict}, regret {certificate.regret_upper:.3g}")
        for mistake in certificate.mistakes:
            row, column = divmod(mistake.state, SIDE)
            ax.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, ec="red", lw=2))
    return figure


def horizon(steps: int = 20, ages: int = 10) -> Figure:
    """The best action at each step and age, under a lease."""
    lease = cb.worlds.machine_replacement(ages).with_horizon(steps)
    by_step = cb.plan(lease.mdp, lease.reward).policy[:-1].reshape(steps, ages)
    colours = {"keep": "#dde3ea", "replace": "#d95f02"}
    figure = Figure((6.5, 2.6), layout="constrained")
    ax = figure.subplots()
    shades = ListedColormap(list(colours.values()))
    ax.pcolormesh(np.arange(steps), np.arange(ages), by_step.T, cmap=shades, ec="white", lw=0.5)
    ax.set(xlabel="step of the lease", ylabel="the machine's age", xticks=range(0, steps, 2))
    keys = [Patch(color=colour, label=action) for action, colour in colours.items()]
    figure.legend(handles=keys, loc="outside right upper", frameon=False)
    return figure


def shrinking() -> Figure:
    """The two fits of docs/fits.md, beside the truth."""
    world = cb.worlds.gridworld(rng=1)
    thin = cb.worlds.demonstrate(world, 10, 20, noise=0.1, rng=1)
    panels = {"True reward": world.reward}
    for prior in (cb.priors.Flat(), cb.priors.Auto()):
        panels[f"Fitted under {prior}"] = cb.fit(thin, "causal-maxent", prior=prior).reward
    figure = Figure((9.5, 2.6), layout="constrained")
    for ax, (title, reward) in zip(figure.subplots(1, 3), panels.items()):
        cb.plots.grid(world.mdp, reward, ax=ax)
        ax.set_title(title)
    return figure


def types() -> Figure:
    """The two kinds of owner of docs/discount-and-types.md, and one fit for all."""
    machines, owners = cb.worlds.machine_replacement(), []
    for count, weights in ((100, [6, 2]), (50, [2.5, 2])):
        typed = machines.replace(reward=machines.features.reward(weights))
        owners += cb.worlds.demonstrate(typed, count, 60, "soft", rng=count).demos.trajectories
    fleet = machines.replace(demos=owners)
    mixture = cb.fit_mixture(fleet, types=2, shared=["upkeep_cost"])
    figure = Figure((6, 3), layout="constrained")
    ax = figure.subplots()
    for fit, share in zip(mixture.fits, mixture.shares):
        ax.plot(fit.policy[:, 1], label=f"a type with {share:.0%} of the owners")
    ax.plot(cb.fit(fleet, "causal-maxent").policy[:, 1], "k:", label="one fit for all")
    ax.set(xlabel="the machine's age", ylabel="chance of a replacement")
    ax.legend(frameon=False)
    return figure


def safety() -> Figure:
    """The yard of examples/safe_policy.py: the spread of each cell's reward, and both routes."""
    example = runpy.run_path(str(DOCS.parent / "examples" / "safe_policy.py"))
    yard, mdp, draws = example["YARD"], example["mdp"], example["draws"]
    spread = (example["features"] @ draws.weights.T).std(axis=1).reshape(yard.shape)
    figure = Figure((9, 2.6), layout="constrained")
    axes = figure.subplots(1, 2)
    for ax, (title, mean_share) in zip(axes, {"Best on average": 1, "Safe": 0}.items()):
        policy = cb.robust_policy(mdp, draws, mean_share=mean_share).policy
        flows = cb.occupancy(mdp, policy)
        image = ax.imshow(spread, cmap="Oranges", vmax=1.3 * spread.max())
        for state, action in np.argwhere(flows > 0.05):
            row, column = divmod(state, yard.shape[1])
            down, right = list(example["MOVES"].values())[action]
            arrow = {"arrowstyle": "-|>", "color": "navy", "lw": 2.5 * flows[state, action]}
            ax.annotate("", (column + right, row + down), (column, row), arrowprops=arrow)
        for (row, column), cell in np.ndenumerate(yard):
            ax.text(column - 0.42, row - 0.15, cell.strip("."))
        ax.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=axes, label="spread of the reward")
    return figure


def plots() -> Figure:
    """What the snippet of docs/plots.md draws."""
    problem = cb.worlds.demonstrate(cb.worlds.machine_replacement(ages=10), 50, 30, "soft")
    fit = cb.fit(problem, "boltzmann")
    forecast = fit.forecast()
    figure = Figure((9, 6.6), layout="constrained")
    axes = figure.subplot_mosaic([["weights", "frequencies"], ["regions", "graph"]])
    cb.plots.weights(fit, ax=axes["weights"])
    cb.plots.frequencies(fit, problem, ax=axes["frequencies"])
    cb.plots.regions(problem, fit, ax=axes["regions"])
    cb.plots.graph(problem, forecast.values, forecast.flows, ax=axes["graph"])
    for name, ax in axes.items():
        ax.set_title(name, family="monospace")
    return figure


if __name__ == "__main__":
    for draw in (mistakes, horizon, shrinking, types, safety, plots):
        draw().savefig(DOCS / f"{draw.__name__}.png", dpi=100)
