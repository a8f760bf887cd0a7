"""Which rows a comparison has, under which labels, and where each one's program comes from."""

from collections.abc import Callable, Container, Iterable, Mapping
from enum import Enum
from typing import TypeAlias

from cvxbirl.fitting.methods import DEFAULT, resolve
from cvxbirl.likelihoods import PolicyMargin
from cvxbirl.likelihoods.base import Likelihood, Posterior
from cvxbirl.model.problem import Problem


class Reference(Enum):
    """The rows that fit nothing, and show what the scores mean."""

    TRUTH = "truth"
    RANDOM = "random"
    FREQUENCIES = "frequencies"


Fitted: TypeAlias = str | Posterior | Likelihood
Method: TypeAlias = Fitted | Callable[[Problem], object]
Methods: TypeAlias = Method | Iterable[Method] | Mapping[str, Method] | None

POLICY_METHOD = "ng-russell-lp"  # the one that needs the expert's whole policy
AS_PUBLISHED = (POLICY_METHOD, "mmp", "ng-russell-paper", "mmp-paper", "maxent-paper")
REFERENCE = "reference"
GIVEN_THE_POLICY = "given the policy"


def default_methods(problem: Problem | None = None) -> list[str]:
    """The names of the main methods that can fit this problem."""
    if problem and problem.preferences and problem.demos is None and problem.policy is None:
        return ["bradley-terry"]  # no other method has anything to fit
    joins = problem is not None and problem.policy is not None and not problem.has_goals
    return [*DEFAULT, POLICY_METHOD] if joins else list(DEFAULT)


def label_methods(methods: Methods) -> dict[str, Method]:
    """Each method under a distinct label. All are checked before any is run."""
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [] if methods is None else [methods]
    pairs = methods.items() if isinstance(methods, Mapping) else ((None, m) for m in methods)
    kept_free = [Reference.RANDOM.value, Reference.FREQUENCIES.value]
    labelled: dict[str, Method] = {}
    for label, method in pairs:
        own = name_of(method)
        labelled[_distinct(own if label is None else str(label), [*labelled, *kept_free])] = method
    return labelled


def name_of(method: Method) -> str:
    """A function's own name, or a method's as `fit` reports it."""
    if callable(method):
        return getattr(method, "__name__", type(method).__name__)
    return resolve(method)[0]


def references(taken: Container[str], truth_known: bool) -> dict[str, Reference]:
    """The reference rows, under labels that no method has taken."""
    rows = [row for row in Reference if truth_known or row is not Reference.TRUTH]
    return {_distinct(row.value, taken): row for row in rows}


def needs_policy(method: Fitted) -> bool:
    """Whether the method reads the expert's whole policy, and not demonstrations."""
    return isinstance(resolve(method)[1].likelihood, PolicyMargin)


def origin(method: Fitted) -> str:
    """Whether a row is a paper's own program, this package's variant of one, or the user's."""
    if not isinstance(method, str):
        source = "your posterior"
    else:
        source = "paper" if name_of(method) in AS_PUBLISHED else "variant"
    return f"{source}, {GIVEN_THE_POLICY}" if needs_policy(method) else source


def competes(origin: str) -> bool:
    """Whether a row learnt from the demonstrations alone, and so can be called the best."""
    return origin != REFERENCE and not origin.endswith(GIVEN_THE_POLICY)


def _distinct(name: str, taken: Container[str]) -> str:
    """The name, with a number after it if it is taken."""
    label = name
    number = 1
    while label in taken:
        number += 1
        label = f"{name} ({number})"
    return label
