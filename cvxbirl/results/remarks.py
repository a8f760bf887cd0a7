"""What a fit says in words. Each note is made from its fields, and none is read back."""

from collections.abc import Iterable, Sequence

import numpy as np

from cvxbirl.model.labels import listing
from cvxbirl.model.mdp import MDP
from cvxbirl.model.noise import FEWEST_CLUSTERS
from cvxbirl.model.notes import Note, NoteKind, as_notes
from cvxbirl.model.problem import Problem
from cvxbirl.numerics.arrays import Array
from cvxbirl.optimise.trace import Trace
from cvxbirl.results.record import FitRecord

MAX_DIRECTIONS = 5  # unidentified ones that are spelt out
MAX_TERMS = 6  # of each such direction
SAME_TERM = 1e-6  # a direction whose terms differ by less than this adds one constant

DEGENERATE = Note(
    "Degenerate: this reward explains nothing, since all choices tie under it or zero weights do "
    "as well. Try other features, another prior or another method.",
    NoteKind.DEGENERATE,
)
DEGENERATE_GAME = Note(
    "Degenerate weights: they say nothing of what the expert wants, as is usual when the game's "
    "value is 0. The answer is the policy, which does at least as well as the demonstrated "
    "frequencies under all the weights allowed. For a reward to read, use causal-maxent.",
    NoteKind.DEGENERATE,
)
SCALE_UNKNOWN = Note(
    "The data do not tell the scale of the weights: larger ones in the same proportions keep "
    "fitting better, as with an expert or a judge who makes no mistakes. Only a prior can set it.",
    NoteKind.SCALE_UNKNOWN,
)
INCOMPLETE = Note(
    "With this many weights, a constant shift is the only unidentified direction looked for.",
    NoteKind.INCOMPLETE,
)
NO_PROBABILITY = Note(
    "There are no standard errors, since this likelihood is not a probability of the "
    "demonstrations. causal-maxent, boltzmann and maxent have them.",
    NoteKind.NO_ERRORS,
)
NO_SAMPLE = Note(
    "There are no standard errors, since the expert is a policy and not a sample.",
    NoteKind.NO_ERRORS,
)
NOT_CONVERGED = Note(
    "There are no standard errors, since the fit did not converge.", NoteKind.NO_ERRORS
)
TOO_MANY = (
    "With this many weights, standard errors are worked out only when asked for: use "
    "fit.table(features=[...]) or fit.interval."
)
ALLOWS_FOR_MODEL = "Errors and intervals allow for the error in the estimated transitions."
FORGOTTEN_ESTIMATE = (
    "Errors and intervals take estimated transitions as exact, and so may be too small: the model "
    "was saved without a record of the steps behind it, or changed since. Estimate it again from "
    "its log or panel."
)
ONE_CLUSTER = (
    "All trajectories are in one cluster, which cannot show how clusters differ. So errors take "
    "the trajectories as independent."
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

# The notes of a fit that bear on anything made from its weights.
CAVEATS = (
    NoteKind.DEGENERATE,
    NoteKind.UNDETERMINED,
    NoteKind.SCALE_UNKNOWN,
    NoteKind.INCOMPLETE,
    NoteKind.DISCOUNT_UNKNOWN,
)


def in_short(notes: Iterable[str]) -> list[str]:
    """Each note as a printed result shows it."""
    return [note.short for note in as_notes(notes)]


def missing(cause: str, names: Sequence[str], mask: Array) -> list[str]:
    """Why the masked weights have no standard error, if there are any."""
    if not mask.any():
        return []
    text = f"No standard error for {_named(names, mask)}: {_WHY_MISSING[cause]}."
    return [Note(text, NoteKind.MISSING_ERROR)]


def undetermined(
    names: Sequence[str], weak: Array, boundless: Array, has_prior: bool, has_choices: bool = True
) -> list[str]:
    """Notes on the masked weights: the `weak` ones, of which the `boundless` run to infinity."""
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
    return [Note(text, NoteKind.UNDETERMINED) for text in notes]


def not_converged(method: str, trace: Trace, objective: float, gap: float) -> str:
    """The message of a fit that stopped short, with the cause and the remedy."""
    cause = "no step improves it in double precision. Rescale the features, or add a Gaussian prior"
    if trace.reached_limit:
        cause = "that is the limit. Raise `max_iterations`, or add a Gaussian prior"
    return (
        f"{method} did not converge: the objective is {objective:.8g}, with a gap of {gap:.2g}, "
        f"after {trace.iterations} iterations, and {cause}. The best point found is this error's "
        "`best`."
    )


def mostly_ties(share: float) -> str:
    """The note for a reward under which this share of the choices tie."""
    return Note(
        f"Degenerate: all actions tie at {share:.0%} of the demonstrated choices, so the reward "
        "says nothing there. Try other features, another prior or another method.",
        NoteKind.DEGENERATE,
    )


def unread(problem: Problem, data: Problem) -> list[str]:
    """That the method passed over some of the problem, of which it read only `data`."""
    notes = []
    if problem.preferences and not data.preferences:
        notes.append(f"This method ignores the problem's preferences. {_USE_BOTH}")
    if problem.demos and not data.demos:
        notes.append(f"This method ignores the problem's demonstrations. {_USE_BOTH}")
    return notes


def on_the_model(mdp: MDP) -> list[str]:
    """What intervals in this model make of its transitions, if those are estimated."""
    if mdp.estimation is not None and mdp.estimation.is_forgetful:
        return [FORGOTTEN_ESTIMATE]
    return [ALLOWS_FOR_MODEL] if mdp.variation is not None else []


def taken_as_exact(problem: Problem) -> list[str]:
    """The errors in the problem's model or data that no interval can allow for."""
    notes = []
    if problem.estimation is not None and problem.estimation.is_forgetful:
        notes.append(FORGOTTEN_ESTIMATE)
    demos = problem.demos
    if demos and demos.clusters is not None and demos.cluster.max() + 1 < FEWEST_CLUSTERS:
        notes.append(ONE_CLUSTER)
    return notes


def error_kind(kind: str, degrees: float, record: FitRecord) -> str:
    """What a printed fit's ± means."""
    unit = f"the {record.data.clusters} clusters" if record.data.clusters else "trajectory"
    cluster = _by_data(record, unit, "comparison", f"{unit} and by comparison")
    line = f"± is one standard error, {_KINDS[kind].format(cluster)}"
    if np.isfinite(degrees):
        line += f"; intervals use t with {degrees:g} degrees of freedom"
    return f"{line}."


def unidentified(names: Sequence[str], directions: Array, record: FitRecord) -> list[str]:
    """A line for each of the first few (D, K) directions that no data would tell."""
    unchanged = _by_data(
        record,
        "no behaviour",
        "none of the comparisons, though it may change behaviour",
        "no behaviour and none of the comparisons",
    )
    lines = [
        f"Unidentified: {_change(names, row)} changes {unchanged}."
        for row in directions[:MAX_DIRECTIONS]
    ]
    if len(directions) > MAX_DIRECTIONS:
        lines.append(f"In all, {len(directions)} directions are unidentified.")
    return lines


def _by_data(record: FitRecord, demonstrations: str, preferences: str, both: str) -> str:
    """The words for the kind of data that the fit read."""
    if record.preferences is None:
        return demonstrations
    return both if record.reads_demonstrations else preferences


def _change(names: Sequence[str], row: Array) -> str:
    """A move of the weights along this direction, in words."""
    used = np.flatnonzero(row)
    if len(used) == 1:
        return f"the weight of {_named(names, row != 0)}"
    if np.ptp(row[used]) < SAME_TERM:
        return f"adding one constant to the weights of {_named(names, row != 0)}"
    terms = [f'{row[k]:+.4g} "{names[k]}"' for k in used[:MAX_TERMS]]
    if len(used) > MAX_TERMS:
        terms.append("...")
    return f"moving the weights along {' '.join(terms)}"


def _named(names: Sequence[str], mask: Array) -> str:
    return listing([names[k] for k in np.flatnonzero(mask).tolist()])
