"""The labels that a table of observations brings in, under the rule that all tables share.

A stray cell would otherwise become a further state, action or junction. So a word that means
missing is refused, and so are two labels that differ only in case or punctuation. Labels that the
user has listed are taken as written.
"""

import re
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd

from cvxbirl.files import cells
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.model.demonstrations import Demonstrations
from cvxbirl.model.labels import listing
from cvxbirl.numerics.arrays import Array

# With so many groups of labels that plainly differ in case alone, the column holds codes in which
# case counts, and its other lookalikes are no slips either.
CASE_SENSITIVE = 20
RARE = 0.01  # of an even share of the decisions: an action that is rarer may be a misspelling
RENAME = "give it another name"
_WHOLE_FLOAT = re.compile(r"-?\d+\.0")

# From each label's group of lookalikes, or -1, the mask of those that are plainly meant.
Evidence = Callable[[Array], Array]


def observed(table: Table, column: str, optional: bool = False) -> tuple[Vocabulary, Array]:
    """A column's labels, and each row's index among them; if `optional`, -1 where it is missing."""
    if not optional:
        refuse_missing(table, column)
    known = vocabulary(column, table.seen(column, ~table.blanks(column)))
    indices = np.where(table.blanks(column), -1, table.indices(column, known, optional))
    refuse_slips(table, known, indices)
    return known, indices


def vocabulary(kind: str, labels: list[str]) -> Vocabulary:
    """Whole numbers lose the ".0" that pandas writes if their column has a blank."""
    if all(_WHOLE_FLOAT.fullmatch(label) for label in labels):
        labels = [label.removesuffix(".0") for label in labels]
    return Vocabulary.of(kind, [], labels)


def refuse_missing(
    table: Table,
    column: str,
    rows: Array | bool = True,
    listed: Collection[str] = (),
    remedy: str = RENAME,
) -> None:
    """Refuse a missing label in these rows. `remedy` is for a word that was meant as a name."""

    def cause(row: int) -> str:
        fill = "Fill it in, or delete the row; in a sequence that leaves a gap."
        word = table.cell(row, column)
        if word:
            return f'"{column}" is "{word}", which means missing. {fill} If it is a name, {remedy}.'
        return f'"{column}" is empty. {fill}'

    table.refuse(table.blanks(column, listed) & rows, cause)


def refuse_slips(
    table: Table,
    known: Vocabulary,
    indices: Array,
    listed: Collection[str] = (),
    evidence: Evidence | None = None,
    remedy: str = RENAME,
    spelling: Callable[[str], str] = cells.coarse_form,
) -> None:
    """Refuse the rarest spelling in a group of lookalikes, unless all of the group are meant.

    Args:
        indices: each row's label, or -1; or several such columns, as (columns, rows).
        listed: the labels that are meant as written.
        evidence: which others the table itself shows to be meant.
        remedy: for labels that do differ.
        spelling: what lookalikes have in common.
    """
    lookalikes = cells.lookalikes(known.labels, spelling)
    if not lookalikes:
        return
    group = np.full(len(known), -1)
    for number, labels in enumerate(lookalikes):
        group[known.find(labels)] = number
    meant = pd.Index(known.labels).isin(listed)
    if evidence is not None:
        meant |= evidence(group)
    doubtful = np.unique(group[(group >= 0) & ~meant])
    uses = np.bincount(indices[indices >= 0], minlength=len(known))
    suspects = np.flatnonzero(np.isin(group, doubtful) & (uses > 0))
    if not len(suspects) or len(lookalikes) - len(doubtful) >= CASE_SENSITIVE:
        return
    slip = min(suspects.tolist(), key=lambda label: (meant[label], uses[label]))
    written = known.labels[slip]
    other = next(label for label in lookalikes[group[slip]] if label != written)
    raise table.error(
        int(np.nonzero(indices == slip)[-1].min()),
        f'the {known.kind} "{written}" is also spelt "{other}". Spell it one way or, if it '
        f"differs, {remedy}.",
    )


def side_by_side(indices: Array, places: Array) -> Evidence:
    """Lookalikes are meant if they occur in one place, as two trajectories at the same step."""

    def evidence(group: Array) -> Array:
        rows = group[indices] >= 0
        uses = pd.DataFrame({"label": indices[rows], "place": places[rows]}).drop_duplicates()
        shared = uses.assign(label=group[uses["label"]]).duplicated(keep=False)
        return np.isin(np.arange(len(group)), uses["label"][shared])

    return evidence


def rare_notes(table: Table, demos: Demonstrations, actions: Sequence[str]) -> list[str]:
    """A misspelt action cannot be told from a rare one, but it changes the model as much."""
    uses = np.bincount(demos.action, minlength=len(actions))
    rare = np.flatnonzero((uses > 0) & (uses < RARE * len(demos.action) / len(actions)))
    if not len(rare):
        return []
    return [
        f"{table.name}: {listing([actions[action] for action in rare.tolist()])} is chosen in only "
        f"{uses[rare].sum():,} of {len(demos.action):,} rows, and is an action of its own. If it "
        "is a misspelling, correct it."
    ]


def list_it(kind: str) -> str:
    """The remedy for a state or an action."""
    return f"list it under `{kind}s` in problem.toml"
