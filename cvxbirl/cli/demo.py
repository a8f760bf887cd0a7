"""`cvxbirl demo`: a first run that needs no files, with its rewards drawn in the terminal."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import cvxbirl as cb
from cvxbirl.cli.options import Json
from cvxbirl.cli.output import reporting_errors, say, say_json
from cvxbirl.errors import InputError

if TYPE_CHECKING:
    from cvxbirl.numerics.arrays import Array

SIZE = 8  # cells along the grid's side
SEED = 3
WALKS = 200  # that the expert demonstrates
STEPS = 100  # in each walk
METHODS = ("ng-russell", "max-margin")
UP = 0  # the grid's first action

CELL_WIDTH = 3  # a digit, an arrow and a space; three grids then fit in 80 columns
TOP_DIGIT = 9  # shown for the highest reward
BLUE = (20, 40, 110)  # the colour of the lowest reward
YELLOW = (220, 210, 60)  # and of the highest
LIGHT_LEVEL = 0.55  # above it, black reads better than white
REFUTATION_LINES = 4  # the verdict and the worst decisions


def demo(
    save: Annotated[Path | None, Option(help="Write the demo's problem folder here.")] = None,
    json: Json = False,
) -> None:
    """Recover a gridworld's reward, then certify one policy and refute another."""
    from cvxbirl.files.folder import PROBLEM
    from cvxbirl.model.rewards import pair_reward
    from cvxbirl.studies.metrics import SolvedReward

    with reporting_errors(json):
        if save and PROBLEM.files_in(save):
            raise InputError(f"{save} already holds a problem's files. Choose a new folder.")
        world = cb.worlds.gridworld(SIZE, rng=SEED)
        mdp = world.mdp
        reward = pair_reward(mdp, world.reward)
        truth = SolvedReward(mdp, reward)
        best = truth.best.policy
        problem = cb.worlds.demonstrate(world, WALKS, STEPS).replace(policy=best)
        if save:
            cb.save(problem, save)
        fits = {name: cb.fit(problem, name) for name in METHODS}
        regrets = {name: truth.regret(fit.policy) for name, fit in fits.items()}
        certified = cb.certify(mdp, world.reward, best)
        refuted = cb.certify(mdp, world.reward, [UP] * mdp.n_states)
    if json:
        summaries = {name: fit.summary() | {"regret": regrets[name]} for name, fit in fits.items()}
        return say_json(
            {"fits": summaries, "certified": certified.summary(), "refuted": refuted.summary()}
        )
    say(
        f"A slippery {SIZE}x{SIZE} grid, and {WALKS} walks by an expert. Each cell shows its "
        f"reward, from 0\n(the lowest) to {TOP_DIGIT} (the highest), and the best move under that "
        "reward.\n"
    )
    panels = {"true reward": (reward[:, 0], best)}
    panels |= {name: (fit.reward[:, 0], fit.policy.argmax(axis=1)) for name, fit in fits.items()}
    _draw(panels)
    scores = ", ".join(f"{name} {regret:.4f}" for name, regret in regrets.items())
    say(f"\nRegret (0 is optimal, 1 is random): {scores}")
    say(f"\nIs the expert's policy optimal for the true reward?\n{certified}")
    say('\nIs "always go up"?')
    say("\n".join(str(refuted).splitlines()[:REFUTATION_LINES]))
    if save:
        say(f"\nWrote the problem to {save}. Next: cvxbirl compare {save}")


def _draw(panels: dict[str, tuple["Array", "Array"]]) -> None:
    """Grids side by side, each of a reward and a policy."""
    from rich.console import Console
    from rich.text import Text

    console = Console()
    arrows = "↑→↓←" if console.encoding.startswith("utf") else "^>v<"
    titles = "  ".join(title.ljust(CELL_WIDTH * SIZE) for title in panels)
    console.print(Text(titles, style="bold"), soft_wrap=True)
    for row in range(SIZE):
        line = Text()
        for reward, policy in panels.values():
            levels = (reward - reward.min()) / (reward.max() - reward.min())
            for state in range(row * SIZE, (row + 1) * SIZE):
                cell = f"{round(TOP_DIGIT * levels[state])}{arrows[policy[state]]}"
                line.append(cell.ljust(CELL_WIDTH), _style(levels[state]))
            line.append("  ")
        console.print(line, soft_wrap=True)


def _style(level: float) -> str:
    """The colours of a cell whose reward is this far, from 0 to 1, towards the highest."""
    shade = ",".join(f"{low + (high - low) * level:.0f}" for low, high in zip(BLUE, YELLOW))
    ink = "black" if level > LIGHT_LEVEL else "bright_white"
    return f"{ink} on rgb({shade})"
