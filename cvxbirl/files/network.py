"""Route choice, from a table of links and one of trips (Fosgerau, Frejinger and Karlström 2013).

A state is the link just travelled. An action takes one of the links that leave its junction, or
arrives there. Each junction has a terminal state of its own, so trips can also pass through it.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxbirl.errors import InputError, needs_memory
from cvxbirl.files.model_tables import NO_FEATURE, attribute_columns
from cvxbirl.files.sequences import Sequences
from cvxbirl.files.spelling import refuse_missing, refuse_slips
from cvxbirl.files.tables import Table, Vocabulary
from cvxbirl.files.times import in_time_order
from cvxbirl.files.unread import RENAME_COUNT, unread_notes
from cvxbirl.model.demonstrations import Demonstrations, from_log
from cvxbirl.model.labels import as_labels, choice, listing, suggestion
from cvxbirl.model.mdp import MDP
from cvxbirl.model.problem import Problem
from cvxbirl.model.sizes import TO_BUILD, Size
from cvxbirl.numerics.arrays import NONE, Array, Sparse, first, scaled_rows

LINK_COLUMNS = ("link", "from", "to")
TRIP_COLUMNS = ("trip", "step", "link")
TURN_COLUMNS = ("from_link", "to_link")
_GAP_REMEDY = (
    'Add the links between them or, if that part of the trip was not recorded, pass gaps="skip" '
    "(--gaps skip)."
)


@needs_memory("reading the network", "links or trips")
def from_network(
    links: Any,
    trips: Any,
    turns: Any = None,
    *,
    unlisted_turns: str = "open",
    cluster: str | None = None,
    gaps: str | None = None,
) -> Problem:
    """A route-choice problem, with certain moves and discount 1, in which trips must end.

    A trip starts on its first link, and is bound for the junction at the end of its last. Each
    table is a data frame or a file's path. Its further columns of numbers are the features, of
    the link entered or the turn made; a cost such as length gets a negative weight.

    Args:
        links: columns `link`, `from` and `to`, with a row for each direction of travel.
        trips: columns `trip`, `step` and `link`, and optionally `count`; or None. `step` only
            puts a trip's links in order, and may be a number or a time.
        turns: columns `from_link` and `to_link`.
        unlisted_turns: "open", with zeros for the turns' features, or "closed".
        cluster: a column of `trips`, such as the driver. Trips that share its value may be
            correlated.
        gaps: "skip" reads links that do not join as a gap in the record, as when a GPS signal is
            lost. The turns on either side count, and the trip keeps its destination.

    Returns:
        A problem whose state i is the link in row i, under its own label. The terminal states
        follow, labelled "junction J". The actions are "exit 1", "exit 2", ... for the links that
        leave a junction, in the table's order, and "arrive".
    """
    only_listed = choice(unlisted_turns, ("open", "closed"), "value of unlisted_turns") == "closed"
    if only_listed and turns is None:
        raise InputError('unlisted_turns="closed" needs a table of the turns that are allowed.')
    skips_gaps = gaps is not None and choice(gaps, ("skip",), "value of gaps") == "skip"
    notes: list[str] = []
    roads = _Roads(Table(links, "links", LINK_COLUMNS))
    names, values = _attributes(roads.table, LINK_COLUMNS, notes)
    features = roads.on_pairs(roads.turn_pairs, values[roads.onto])
    allowed = roads.turn_pairs
    if turns is not None:
        table = Table(turns, "turns", TURN_COLUMNS)
        turn_names, values = _attributes(table, TURN_COLUMNS, notes)
        listed = roads.listed_turns(table)
        if only_listed:
            allowed = listed
        else:
            notes += _unlisted_note(table, turn_names, len(allowed) - len(listed))
        names = names + turn_names
        features = sp.hstack([features, roads.on_pairs(listed, values)])
    if not names:
        raise InputError(f'{roads.table.name} has no column of numbers. Add one, such as "length".')
    mdp = roads.model(allowed)
    demos = None
    if trips is not None:
        table = Table(trips, "trips", TRIP_COLUMNS)
        read = [*TRIP_COLUMNS, "count", *filter(None, [cluster])]
        notes += unread_notes(table, read, weights=RENAME_COUNT)
        demos = roads.trips(table, mdp, cluster, skips_gaps, notes)
    features = scaled_rows(features, mdp.available.ravel())
    labels = as_labels(names, len(names), "The attributes of the links and turns")
    return Problem(mdp, demos, features, labels, notes=notes)


class _Roads:
    """The links, and how they join.

    Attributes:
        tail, head: each link's junctions. `tail` is -1 where no link leads to the junction.
        exit: each link's number among those that leave its junction, which is its action.
        turn_pairs, onto: the pair of every turn, and the link that it enters.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        codes, labels = table.labels("link")
        self.links = Vocabulary([labels[code] for code in codes.tolist()], "link")
        advice = " Each direction of a road needs its own label."
        table.refuse_repeats(self.links.find(self.links.labels), "link", advice)
        self.junctions, self.tail, self.head = _junctions(table)
        entered = np.flatnonzero(self.tail >= 0)
        shape = len(self.junctions), len(self.links)
        leaving = sp.csr_array((np.ones(len(entered)), (self.tail[entered], entered)), shape=shape)
        exits = np.diff(leaving.indptr)
        self.n_states = sum(shape)
        self.n_actions = int(exits.max()) + 1
        self._check_size(exits)
        self.exit = np.zeros(len(self.links), int)
        self.exit[leaving.indices] = np.arange(leaving.nnz) - np.repeat(leaving.indptr[:-1], exits)
        source, self.onto = leaving[self.head].nonzero()
        self.turn_pairs = self._pairs(source, self.onto)

    def model(self, allowed: Array) -> MDP:
        """The model with the turns that have these pairs."""
        kept = np.isin(self.turn_pairs, allowed)
        n_links = len(self.links)
        arriving = np.arange(1, n_links + 1) * self.n_actions - 1
        pairs = np.append(self.turn_pairs[kept], arriving)
        successors = np.append(self.onto[kept], n_links + self.head)
        shape = self.n_states * self.n_actions, self.n_states
        return MDP(
            sp.csr_array((np.ones(len(pairs)), (pairs, successors)), shape=shape),
            discount=1,
            terminal=np.arange(n_links, self.n_states),
            states=[*self.links.labels, *(f"junction {name}" for name in self.junctions.labels)],
            actions=[*(f"exit {number}" for number in range(1, self.n_actions)), "arrive"],
            endless="forbidden",
        )

    def on_pairs(self, pairs: Array, values: Sparse) -> Sparse:
        """The (S*A, K) matrix with these rows at these pairs."""
        entries = values.tocoo()
        shape = self.n_states * self.n_actions, values.shape[1]
        return sp.csr_array((entries.data, (pairs[entries.row], entries.col)), shape=shape)

    def listed_turns(self, table: Table) -> Array:
        """The pair of each row of a table of turns."""
        source, onto = (self._find(table, column) for column in TURN_COLUMNS)
        rows = np.arange(len(source))
        self._refuse_breaks(table, rows, source, onto, "Correct the row, or delete it.")
        pairs = self._pairs(source, onto)
        table.refuse_repeats(pairs, "turn")
        return pairs

    def trips(
        self, table: Table, mdp: MDP, cluster: str | None, skips_gaps: bool, notes: list[str]
    ) -> Demonstrations:
        """Each trip's turns, and then its arrival. The turn into a gap was not seen."""
        trips = Sequences.of(table, "trip")
        steps = in_time_order(table, "step")
        trips.refuse_slips(steps)
        link = self._find(table, "link")
        order = trips.order(steps, "step")
        earlier, later = trips.neighbours(order)
        before_gap = np.zeros(len(link), bool)
        if skips_gaps:
            before_gap[earlier] = self.head[link[earlier]] != self.tail[link[later]]
            notes += _gaps_notes(trips, order, before_gap)
            joined = ~before_gap[earlier]
            earlier = earlier[joined]
            later = later[joined]
        self._refuse_breaks(table, later, link[earlier], link[later], _GAP_REMEDY, trips)
        action = np.full(len(link), self.n_actions - 1)
        action[earlier] = self.exit[link[later]]
        banned = ~mdp.available[link[earlier], action[earlier]]
        if banned.any():
            before = earlier[first(banned)]
            row = later[first(banned)]
            raise table.error(
                row,
                f'{trips.name(row)} turns from link "{mdp.states[link[before]]}" to link '
                f'"{mdp.states[link[row]]}", which is not listed. Add it to the turns.',
            )
        trip = trips.member[order]
        link = link[order]
        action = action[order]
        step = np.arange(len(trip)) - np.searchsorted(trip, trip)
        seen = ~before_gap[order]
        arrives = seen & (action == self.n_actions - 1)
        goals = len(self.links) + self.head[link[arrives]]
        following = np.where(arrives, goals[trip], np.roll(link, -1))
        return from_log(
            trip[seen],
            step[seen],
            link[seen],
            action[seen],
            goals,
            trips.names,
            trips.counts(),
            following[seen],
            trips.clusters(cluster),
        )

    def _pairs(self, source: Array, onto: Array) -> Array:
        """The pair of each turn from a link `source` to a link `onto`."""
        return source.astype(np.int64) * self.n_actions + self.exit[onto]

    def _find(self, table: Table, column: str) -> Array:
        """The link that each row names in this column."""

        def why_unknown(label: str) -> str:
            return (
                f'there is no link "{label}" in {self.table.name}. Add it there, or correct this '
                f"row. {suggestion(label, self.links.labels)}"
            )

        return table.indices(column, self.links, why_unknown=why_unknown)

    def _refuse_breaks(
        self,
        table: Table,
        rows: Array,
        source: Array,
        onto: Array,
        remedy: str,
        trips: Sequences | None = None,
    ) -> None:
        """Refuse the first of these rows whose link `onto` does not start where `source` ends."""
        broken = self.head[source] != self.tail[onto]
        if broken.any():
            row, one, other = (int(column[first(broken)]) for column in (rows, source, onto))
            if one == other and trips:
                raise table.error(
                    row,
                    f'{trips.name(row)} has the link "{self.links.labels[one]}" twice running. If '
                    "it was logged again, as for each GPS point, keep one row. If the trip turned "
                    f"back, name the link of the other direction, which needs its own row in "
                    f'{self.table.name}. If links are missing, pass gaps="skip" (--gaps skip).',
                )
            if self._ends(one) & self._ends(other):
                remedy = (
                    "If one is a two-way street that is taken in reverse, give each direction its "
                    f"own row and label in {self.table.name}. Otherwise: {remedy}"
                )
            raise table.error(
                row,
                f"the links{f' of {trips.name(row)}' if trips else ''} do not join: "
                f'"{self.links.labels[one]}" ends at junction "{self.table.cell(one, "to")}", but '
                f'"{self.links.labels[other]}" starts at "{self.table.cell(other, "from")}". '
                + remedy,
            )

    def _ends(self, link: int) -> set[str]:
        """The two junctions of a link, as the table writes them."""
        return {self.table.cell(link, "from"), self.table.cell(link, "to")}

    def _check_size(self, exits: Array) -> None:
        turns = int(exits[self.head].sum())
        attributes = len(self.table.headers) - len(LINK_COLUMNS)
        Size(self.n_states, self.n_states * self.n_actions, turns, turns * attributes).check(
            TO_BUILD,
            f"{self.table.name}, with {exits.max():,} links leaving junction "
            f'"{self.junctions.labels[int(exits.argmax())]}",',
            "Split the busiest junctions, or use a smaller network.",
        )


def _junctions(table: Table) -> tuple[Vocabulary, Array, Array]:
    """The junctions that links enter, and each link's first and last among them, or -1.

    Junctions that differ only in case are meant if links both enter and leave each.
    """
    for column in ("from", "to"):
        refuse_missing(table, column)
    entered = table.vocabulary("to")
    # A number in "from" may be written as a float. Any other spelling is a junction of its own.
    starts = table.seen("from")
    sources = [
        label
        for label, index in zip(starts, entered.find(starts))
        if index < 0 or entered.labels[index].lower() != entered.labels[index].upper()
    ]
    known = Vocabulary.of("junction", entered.labels, sources)
    tail = table.indices("from", known)
    head = table.indices("to", known)

    def passed_through(group: Array) -> Array:
        return np.isin(np.arange(len(group)), np.intersect1d(tail, head))

    refuse_slips(table, known, np.array([tail, head]), evidence=passed_through)
    return entered, np.where(tail < len(entered), tail, -1), head


def _attributes(table: Table, keys: tuple[str, ...], notes: list[str]) -> tuple[list[str], Sparse]:
    """The names and values of a table's further columns of numbers."""
    places = attribute_columns(table, keys)
    notes += unread_notes(table, [*keys, *places])
    columns = [table.numbers(place, advice=NO_FEATURE) for place in places]
    values = np.reshape(columns, (len(places), len(table)))
    return [table.headers[place] for place in places], sp.csr_array(values.T)


def _gaps_notes(trips: Sequences, order: Array, before_gap: Array) -> list[str]:
    """Notes on the gaps, given the rows' order and the mask of the rows that one follows."""
    name = trips.table.name
    notes = []
    if before_gap.any():
        notes.append(
            f"{name}: {before_gap.sum():,} gaps in {len(np.unique(trips.member[before_gap])):,} "
            "trips are skipped. Each trip is bound for the end of its last link."
        )
    late = (before_gap & (trips.previous(order) == NONE)).sum()
    if late:
        notes.append(
            f"{name}: {late:,} trips have a gap after their first link, so a forecast starts them "
            "after it. To start them on that link, give the demand (`start`, or --demand)."
        )
    return notes


def _unlisted_note(table: Table, attributes: list[str], unlisted: int) -> list[str]:
    """A note on the turns that are open though the table lacks them, if there are any."""
    if not attributes:
        raise InputError(
            f"{table.name} has no column of numbers. Add the turns' attributes or, if it lists "
            'the turns that are allowed, pass unlisted_turns="closed" (--unlisted-turns closed).'
        )
    note = (
        f"{unlisted:,} turns are not in {table.name}. They are open, with 0 for "
        f'{listing(attributes)}. If they are banned, pass unlisted_turns="closed".'
    )
    return [note] if unlisted else []
