"""What `certify` and `verify` are about: a problem folder, or a model file with a property."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import cvxbirl as cb
from cvxbirl.cli.options import given
from cvxbirl.errors import InputError

MODEL_SUFFIXES = (".prism", ".nm", ".pm", ".jani", ".drn")

Endless = Annotated[
    str | None,
    Option(
        metavar="allowed|forbidden",
        help="At discount 1: may a policy go on for ever? In place of the folder's setting.",
    ),
]
Property = Annotated[
    str | None,
    Option("--property", help="For a PRISM, JANI or DRN file, such as 'Pmax=? [F \"goal\"]'."),
]
Constants = Annotated[str | None, Option(help="The file's open constants, such as K=2,N=3.")]
Reach = Annotated[
    list[str] | None,
    Option(metavar="STATE", help="Ask for the chance of reaching this state. It may be repeated."),
]
Avoid = Annotated[
    list[str] | None, Option(metavar="STATE", help="With --reach: before entering this state.")
]
Minimise = Annotated[bool, Option("--minimise", help="With --reach: the least chance is best.")]


@dataclass(frozen=True)
class Subject:
    """The options that say which problem is meant."""

    path: Path
    property: str | None
    constants: str | None
    reward: Path | None
    policy: Path | None
    reach: list[str] | None
    avoid: list[str] | None
    minimise: bool
    endless: str | None
    estimate: bool
    unseen: str | None

    def read(self, needs_reward: bool) -> tuple["cb.Problem", int]:
        """The problem, and the sign that turns its values into those that were asked for."""
        from cvxbirl.model.reach import NEGATED

        if (self.avoid or self.minimise) and not self.reach:
            raise InputError("--avoid and --minimise need --reach, the state to be reached.")
        if self.property is not None or self.path.suffix.lower() in MODEL_SUFFIXES:
            problem, negated = self._from_model_file()
        else:
            problem = self._from_folder(needs_reward and not self.reach)
            negated = self.minimise
        if self.endless is not None:
            problem = problem.replace(mdp=problem.mdp.replace(endless=self.endless))
        if negated:  # values are printed in the sign that was asked for
            problem = problem.replace(notes=[note for note in problem.notes if note is not NEGATED])
        return problem, -1 if negated else 1

    def _from_model_file(self) -> tuple["cb.Problem", bool]:
        """The problem, and whether its values are the property's negated."""
        from cvxbirl.files.model_tables import ValuedTables
        from cvxbirl.files.storm import read_storm

        if self.property is None:
            raise InputError(f"{self.path} needs --property, such as 'Pmax=? [F \"goal\"]'.")
        if self.reward or self.reach or self.estimate or self.unseen:
            raise InputError(
                "--reward, --reach, --estimate and --unseen are for a problem folder. For a model "
                "file, --property says what is asked."
            )
        problem, negated = read_storm(self.path, self.property, self.constants)
        if self.policy:
            problem = problem.replace(policy=ValuedTables(problem.mdp).policy(self.policy))
        return problem, negated

    def _from_folder(self, needs_reward: bool) -> "cb.Problem":
        """A proof reads no features, unless they say which pairs an estimated model has."""
        if self.constants is not None:
            raise InputError("--constants is for a PRISM or JANI file, with --property.")
        if self.reach and self.reward:
            raise InputError("--reach sets the reward. Leave out one of --reach and --reward.")
        options = given(reward=self.reward, policy=self.policy)
        if not self.estimate:
            options["features"] = None
        needed = ("reward",) if needs_reward else ()
        problem = load_with(self.path, self.estimate, needed, unseen=self.unseen, **options)
        if not self.reach:
            return problem
        mdp = problem.mdp
        target = _states(mdp, self.reach, "--reach")
        chance = cb.reach(mdp, target, _states(mdp, self.avoid or [], "--avoid"), self.minimise)
        return chance.replace(policy=problem.policy, notes=[*problem.notes, *chance.notes])


def _states(mdp: "cb.MDP", labels: list[str], option: str) -> list[int]:
    from cvxbirl.files.tables import Vocabulary

    known = Vocabulary(mdp.states, "state")
    for label in known.lacking(labels):
        raise InputError(f"{option}: {known.unknown(label)}")
    return known.find(labels).tolist()


def load_with(
    folder: Path, estimate: bool, needed: tuple[str, ...], **options: Any
) -> "cb.Problem":
    """A problem with the needed tables. Demonstrations are read only to estimate its model."""
    unread: dict[str, Any] = {} if estimate else {"demonstrations": None}
    problem = cb.load(folder, estimate=estimate, preferences=None, **unread, **options)
    for name in needed:
        if getattr(problem, name) is None:
            raise InputError(f"{folder} has no {name}.csv. Add one, or give --{name} FILE.")
    return problem
