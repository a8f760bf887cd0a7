"""Have stormpy parse a model and a property, and build the model's states in exact arithmetic."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from cvxbirl.errors import InputError
from cvxbirl.model.labels import listing, suggestion
from cvxbirl.numerics.fractions import fraction

_SUPPORTED = 'Ask Pmax, Pmin, Rmax or Rmin, with F or U and no bound, as in Pmax=? [F "goal"].'
_OTHER_PATHS = {
    "BoundedUntilFormula": "a bound on steps or rewards",
    "GloballyFormula": "the operator G",
    "ConditionalFormula": "a condition",
    "CumulativeRewardFormula": "a cumulative reward, C",
    "InstantaneousRewardFormula": "an instantaneous reward, I",
    "LongRunAverageRewardFormula": "a long-run average",
}
_OTHER_OPERATORS = {
    "LongRunAverageOperatorFormula": "a long-run average",
    "MultiObjectiveFormula": "several objectives",
    "TimeOperatorFormula": "the operator T",
}


def storm() -> Any:
    """The module stormpy."""
    try:
        import stormpy
    except ImportError:
        raise InputError(
            "Reading a PRISM, JANI or DRN model needs stormpy. Install the extra: "
            'pip install ".[storm]"'
        ) from None
    return stormpy


@contextmanager
def storm_errors() -> Iterator[None]:
    """Raise Storm's complaints as `InputError`, and keep its log out of the standard output."""
    stormpy = storm()
    level = stormpy.developer.get_log_level()
    stormpy.developer.set_log_level(stormpy.developer.LogLevel.OFF)
    try:
        yield
    except (RuntimeError, stormpy.exceptions.StormError) as error:
        raise InputError(f"Storm cannot use the model or the property. {error}".strip()) from None
    finally:
        stormpy.developer.set_log_level(level)


@dataclass(frozen=True)
class Question:
    """A property of a supported kind. Its formulas are stormpy's.

    Attributes:
        formula: the whole.
        meanwhile: the states to keep to on the way.
        target: the states to reach.
    """

    formula: Any
    meanwhile: Any
    target: Any
    minimise: bool

    @classmethod
    def of(cls, asked: Any) -> "Question":
        """From a stormpy property or formula. Any other kind is refused by name."""
        stormpy = storm()
        formula = asked
        if isinstance(asked, stormpy.logic.Property):
            formula = asked.get_raw_formula()
            if "'\"init\"'-states" not in str(asked):  # stormpy shows a filter in no other way
                raise _unsupported(formula, "a filter on other states than the initial one")
        if not (formula.is_probability_operator_formula or formula.is_reward_operator_formula):
            kind = _OTHER_OPERATORS.get(type(formula).__name__, "no outer P or R")
            raise _unsupported(formula, kind)
        if formula.has_bound:
            raise _unsupported(formula, "a threshold in place of =?")
        path = formula.subformula
        if path.is_eventually_formula:
            meanwhile = stormpy.parse_property("true").get_raw_formula()
            target = path.subformula
        elif path.is_until_formula:
            meanwhile = path.left_subformula
            target = path.right_subformula
        else:
            raise _unsupported(formula, _OTHER_PATHS.get(type(path).__name__, f"the path {path}"))
        for part in (meanwhile, target):
            if "[" in str(part) or not isinstance(part, stormpy.logic.StateFormula):
                raise _unsupported(formula, f"the nested formula {part}")
        if not formula.has_optimality_type:
            raise _unsupported(formula, "neither max nor min")
        minimise = formula.optimality_type == stormpy.logic.OptimizationDirection.MINIMIZE
        return cls(formula, meanwhile, target, minimise)

    @property
    def is_reward(self) -> bool:
        return bool(self.formula.is_reward_operator_formula)

    @staticmethod
    def states(model: Any, formula: Any) -> Any:
        """The bit vector of the states in which a formula holds."""
        return storm().model_checking(model, formula).get_truth_values_vector()

    def finite_states(self, model: Any) -> Any:
        """The bit vector of the states that are sure to reach the target.

        For a minimum one policy must be sure, and for a maximum every policy.
        """
        tools = storm().developer
        search = tools.perform_prob01_max if self.minimise else tools.perform_prob01_min
        return search(model, self.states(model, self.meanwhile), self.states(model, self.target))[1]

    def reward_model(self, model: Any) -> Any:
        """The rewards that the formula names, or else the model's only ones."""
        names = sorted(model.reward_models)
        if not names:
            raise InputError(f"{self.formula} needs rewards, but the model has none.")
        if not self.formula.has_reward_model_name():
            if len(names) > 1 and "" not in names:
                raise InputError(
                    f"The model has the rewards {listing(names)}. Name one, as in "
                    f'R{{"{names[0]}"}}min.'
                )
            return model.get_reward_model(names[0])
        name = self.formula.reward_name
        if name not in names:
            raise InputError(f'The model has no rewards "{name}". {suggestion(name, names)}')
        return model.get_reward_model(name)


def _unsupported(formula: Any, kind: str) -> InputError:
    return InputError(f"The property {formula} has {kind}, which is not supported. {_SUPPORTED}")


def built(
    model: Any, asked: Any, constants: str | Mapping[str, Any] | None
) -> tuple[Any, Question]:
    """A sparse stormpy MDP and the question, from the arguments of `from_storm`."""
    stormpy = storm()
    named: list[Any] = []
    if isinstance(model, str | os.PathLike):
        model, named = _parsed(Path(model))
    if isinstance(model, stormpy.io.PrismProgram | stormpy.io.JaniModel):
        return _explored(model, _property(asked, model, named), constants)
    if not getattr(model, "is_sparse_model", False):
        raise InputError(
            "model must be the path of a PRISM, JANI or DRN file, a stormpy program or a sparse "
            f"stormpy model, not {type(model).__name__}."
        )
    _require_mdp(model)
    if model.supports_parameters or model.supports_uncertainty:
        kind = "parametric" if model.supports_parameters else "an interval model"
        raise InputError(f"The model is {kind}. Give each probability one value.")
    if constants:
        raise InputError("The model is already built, so it has no constants. Leave them out.")
    return model, Question.of(_property(asked, None, named))


def _parsed(path: Path) -> tuple[Any, list[Any]]:
    """A file's program or explicit model, and the properties that it holds. PRISM by default."""
    stormpy = storm()
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of a PRISM, JANI or DRN model.")
    if path.suffix.lower() == ".jani":
        return stormpy.parse_jani_model(path)
    if path.suffix.lower() == ".drn":
        options = stormpy.io.DirectEncodingParserOptions()
        with path.open("rb") as file:  # Storm reads actions' names only if the header counts them
            header = takewhile(lambda line: not line.startswith(b"@model"), file)
            options.build_choice_labeling = any(line.startswith(b"@nr_choices") for line in header)
        return stormpy.build_model_from_drn[stormpy.Rational](path, options=options), []
    # Without PRISM's leniency, a CTMC would be refused for its syntax and not for its kind.
    return stormpy.parse_prism_program(path, prism_compatibility=True), []


def _require_mdp(model: Any) -> None:
    try:
        kind = model.model_type.name
    except ValueError:  # stormpy has no name for a timed automaton or a game, but its text has
        kind = str(model).split()[0].upper()
    if kind != "MDP":
        raise InputError(f"The model is of the kind {kind}, and only an MDP is supported.")


def _property(asked: Any, program: Any, named: list[Any]) -> Any:
    """A stormpy property or formula, from itself, its text, or its name among these."""
    stormpy = storm()
    if isinstance(asked, stormpy.logic.Property | stormpy.logic.Formula):
        return asked
    if not isinstance(asked, str):
        raise InputError(f"property must be text, not {type(asked).__name__}. {_SUPPORTED}")
    by_name = {each.get_name(): each for each in named}
    if asked in by_name:
        return by_name[asked]
    if by_name and "[" not in asked:
        raise InputError(f'The model has no property "{asked}". {suggestion(asked, by_name)}')
    try:
        return stormpy.parse_property(asked, program)
    except RuntimeError as error:
        raise InputError(f"Storm cannot read the property. {_SUPPORTED}\n{error}") from None


def _explored(
    program: Any, asked: Any, constants: str | Mapping[str, Any] | None
) -> tuple[Any, Question]:
    """Build a program's states, as far as the question needs them."""
    stormpy = storm()
    _require_mdp(program)
    Question.of(asked)  # to refuse it before the work
    if not isinstance(asked, stormpy.logic.Property):
        asked = stormpy.parse_property(str(asked), program)
    if isinstance(constants, Mapping):  # as text, Storm reads fractions and checks each one's type
        constants = ",".join(f"{name}={_constant(value)}" for name, value in constants.items())
    program, (asked,) = stormpy.instantiate_constants(program, constants or "", asked)
    missing = [constant.name for constant in program.constants if not constant.defined]
    if missing:
        raise InputError(
            f"The model leaves the constant {listing(missing)} open. Give it in `constants`, as "
            f'in "{missing[0]}=2".'
        )
    options = stormpy.BuilderOptions(asked, stormpy.io.SymbolicModelDescription(program))
    options.set_build_state_valuations()
    options.set_build_choice_labels()
    options.set_exploration_checks()  # or a variable that leaves its range wraps round unnoticed
    return stormpy.build_model[stormpy.Rational](program, options=options), Question.of(asked)


def _constant(value: Any) -> str:
    """A constant's value as Storm reads it. A float stands for a fraction, as it does in proofs."""
    if isinstance(value, float) and math.isfinite(value):
        return str(fraction(value))
    return str(value).lower()  # Storm's booleans are true and false
