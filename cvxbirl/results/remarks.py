"""What a fit says in words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cvxbirl.model.labels import listing
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.trace import Trace

MAX_DIRECTIONS, MAX_TERMS = 5, 6  # that are spelt out

DEGENERATE = (
    "Degenerate: this reward explains nothing, since all choices tie under it or zero weights do "
    "as well. Try other features, another prior or another method."
)
DEGENERATE_GAME = (
    "Degenerate weights: they say nothing of what the expert wants, as is usual when the game's "
    "value is 0. The answer is the policy, which does at least as well as the demonstrated "
    "frequencies under all the weights allowed. For a reward to read, use causal-maxent."
)
SCALE_UNKNOWN = (
    "The data do not tell the scale of the weights: larger ones in the same proportions keep "
    "fitting better, as with an expert or a judge who makes no mistakes. Only a prior can set it."
)
INCOMPLETE = (
    "With this many weights, a constant shift is the only unidentified direction looked for."
)
NO_PROBABILITY = (
    "There are no standard errors, since this likelihood is not a probability of the "
    "demonstrations. causal-maxent, boltzmann and maxent have them."
)
NO_SAMPLE = "There are no standard errors, since the expert is a policy and not a sample."
NOT_CONVERGED = "There are no standard errors, since the fit did not converge."
TOO_MANY = (
    "With this many weights, standard errors are worked out only when asked for: use "
    "fit.table(features=[...]) or fit.interval."
)
_WHY_MISSING = {
    "held": "held in place by the prior",
    "unidentified": "unidentified. Fix a weight with priors.Fixed to identify the others",
    "boundless": "the estimate is not finite",
    "uninformed": "these data hold no information on them",
    "unclustered": 'clustering needs two trajectories or comparisons. Use errors="scores"',
}
_KINDS = {
    "scores": "from the outer product of scores",
    "hessian": "from the Hessian",
    "clustered": "clustered by {}",
}
_USE_BOTH = "To use both kinds of data, fit causal-maxent+bradley-terry."
# Words for a fit of demonstrations, of preferences, and of both.
_CLUSTERS = "trajectory", "comparison", "trajectory and by comparison"
_UNCHANGED = (
    "no behaviour",
    "none of the comparisons, though it may change behaviour",
    "no behaviour and none of the comparisons",
)


def missing(cause: str, names: Sequence[str], mask: Array) -> list[str]:
    """Why these weights have no standard error."""
    return [f"No standard error for {_named(names, mask)}: {_WHY_MISSING[cause]}."] * bool(
        mask.any()
    )


def undetermined(
    names: Sequence[str], weak: Array, boundless: Array, has_prior: bool, has_choices: bool = True
) -> list[str]:
    example = "no judgement ever goes against them"
    if has_choices:
        example = "an action is never chosen or a state never seen"
    source = (
        "Their values come largely from the prior." if has_prior else "Do not rely on their values."
    )
    notes = []
    if boundless.any():
        notes.append(
            f"Undetermined: the weights of {_named(names, boundless)} have no finite estimate, as "
            f"when {example}. {source}"
        )
    if (weak & ~boundless).any():
        notes.append(
            f"Undetermined: the data say too little about the weights of "
            f"{_named(names, weak & ~boundless)}. {source}"
        )
    return notes


def not_converged(method: str, trace: Trace, objective: float, gap: float) -> str:
    cause = "no step improves it in double precision. Rescale the features, or add a Gaussian prior"
    if trace.reached_limit:
        cause = "that is the limit. Raise `max_iterations`, or add a Gaussian prior"
    return (
        f"{method} did not converge: the objective is {objective:.8g}, with a gap of {gap:.2g}, "
        f"after {trace.iterations} iterations, and {cause}. The best point found is this error's "
        "`best`."
    )


def mostly_ties(share: float) -> str:
    return (
        f"Degenerate: all actions tie at {share:.0%} of the demonstrated choices, so the reward "
        "says nothing there. Try other features, another prior or another method."
    )


def unread(problem: Problem, data: Problem) -> list[str]:
    """That the method passed over some of the problem, of which it read only `data`."""
    notes = []
    if problem.preferences and not data.preferences:
        notes.append(f"This method ignores the problem's preferences. {_USE_BOTH}")
    if problem.demos and not data.demos:
        notes.append(f"This method ignores the problem's demonstrations. {_USE_BOTH}")
    return notes


def error_kind(kind: str, degrees: float, provenance: Mapping[str, Any] | None = None) -> str:
    source = _KINDS[kind].format(_by_data(provenance, _CLUSTERS))
    interval = f"; intervals use t with {degrees:g} degrees of freedom" * bool(np.isfinite(degrees))
    return f"± is one standard error, {source}{interval}."


def unidentified(
    names: Sequence[str], directions: Array, provenance: Mapping[str, Any] | None = None
) -> list[str]:
    lines = [
        f"Unidentified: {_change(names, row)} changes {_by_data(provenance, _UNCHANGED)}."
        for row in directions[:MAX_DIRECTIONS]
    ]
    if len(directions) > MAX_DIRECTIONS:
        lines.append(f"In all, {len(directions)} directions are unidentified.")
    return lines


def _by_data(provenance: Mapping[str, Any] | None, words: tuple[str, str, str]) -> str:
    demonstrations, preferences, both = words
    if not provenance or "comparisons" not in provenance:
        return demonstrations
    return both if provenance["decisions"] else preferences


def _change(names: Sequence[str], row: Array) -> str:
    used = np.flatnonzero(row)
    if len(used) == 1:
        return f"the weight of {_named(names, row != 0)}"
    if np.ptp(row[used]) < 1e-6:
        return f"adding one constant to the weights of {_named(names, row != 0)}"
    terms = " ".join(f'{row[k]:+.4g} "{names[k]}"' for k in used[:MAX_TERMS])
    return f"moving the weights along {terms}{' ...' * (len(used) > MAX_TERMS)}"


def _named(names: Sequence[str], mask: Array) -> str:
    return listing([names[k] for k in np.flatnonzero(mask).tolist()])
