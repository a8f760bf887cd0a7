"""`cvxbirl demo`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import cvxbirl as cb
from cvxbirl.cli.options import Json
from cvxbirl.cli.output import reporting_errors, say, say_json
from cvxbirl.errors import InputError

SIZE = 8
METHODS = ("ng-russell", "max-margin")


def demo(
    save: Annotated[Path | None, Option(help="Write the demo's problem folder here.")] = None,
    json: Json = False,
) -> None:
    """Recover a gridworld's reward, then certify one policy and refute another."""
    from cvxbirl.files.folder import own_files
    from cvxbirl.model.rewards import pair_reward
    from cvxbirl.studies.metrics import Truth

    with reporting_errors(json):
        if save and any(own_files(save).values()):
            raise InputError(f"{save} already holds a problem's files. Choose a new folder.")
        world = cb.worlds.gridworld(SIZE, rng=3)
        mdp = world.mdp
        truth = Truth(mdp, pair_reward(mdp, world.reward))
        best = truth.best.policy
        problem = cb.worlds.demonstrate(world, 200, 100).replace(policy=best)
        if save:
            cb.save(problem, save)
        fits = {name: cb.fit(problem, name) for name in METHODS}
        regrets = {name: truth.regret(fit.policy) for name, fit in fits.items()}
        certified, refuted = (cb.certify(mdp, world.reward, policy) for policy in (best, 0 * best))
    if json:
        summaries = {name: fit.summary() | {"regret": regrets[name]} for name, fit in fits.items()}
        return say_json(
            {"fits": summaries, "certified": certified.summary(), "refuted": refuted.summary()}
        )
    say(
        f"A slippery {SIZE}x{SIZE} grid, and 200 walks by an expert. Each cell shows its reward, "
        "from 0"
    )
    say("(the lowest) to 9 (the highest), and the best move under that reward.\n")
    panels = {"true reward": (world.reward, best)}
    panels |= {name: (fit.reward[:, 0], fit.policy.argmax(axis=1)) for name, fit in fits.items()}
    _draw(panels)
    say(
        "\nRegret (0 is optimal, 1 is random): "
        + ", ".join(f"{n} {r:.4f}" for n, r in regrets.items())
    )
    say(f"\nIs the expert's policy optimal for the true reward?\n{certified}")
    say('\nIs "always go up"?\n' + "\n".join(str(refuted).splitlines()[:4]))
    if save:
        say(f"\nWrote the problem to {save}. Next: cvxbirl compare {save}")


def _draw(panels: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console()
    arrows = "↑→↓←" if console.encoding.startswith("utf") else "^>v<"
    console.print(
        Text("  ".join(title.ljust(3 * SIZE) for title in panels), style="bold"), soft_wrap=True
    )
    for row in range(SIZE):
        line = Text()
        for reward, policy in panels.values():
            levels = (reward - reward.min()) / (reward.max() - reward.min())
            for state in range(row * SIZE, (row + 1) * SIZE):
                level = levels[state]
                shade = f"rgb({20 + 200 * level:.0f},{40 + 170 * level:.0f},{110 - 50 * level:.0f})"
                ink = "black" if level > 0.55 else "bright_white"
                line.append(f"{round(9 * level)}{arrows[policy[state]]} ", f"{ink} on {shade}")
            line.append("  ")
        console.print(line, soft_wrap=True)
