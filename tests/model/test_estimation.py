"""How a model was estimated is a field, and notes are only words."""

import pickle

import numpy as np
import pandas as pd
import pytest

import cvxbirl as cb
from cvxbirl.model.notes import Note, NoteKind

WORLD = cb.worlds.gridworld(5)
LOG = cb.worlds.demonstrate(WORLD, 12, 15, expert="soft").demos
CLOSED = cb.estimate(LOG, 0.9, unseen="closed")
OPEN = cb.estimate(LOG, 0.9, unseen="open")
BUILDERS = {
    "discount": lambda p: p.replace(mdp=p.mdp.replace(discount=0.5)),
    "without": lambda p: p.replace(mdp=p.mdp.without(states=[0]), demos=None),
    "features": lambda p: p.replace(features="pairs"),
    "horizon": lambda p: p.with_horizon(15, discount=1),
    "own steps": lambda p: p.with_horizon(15, transitions=lambda step: p.mdp),
    "history": lambda p: p.with_history(),
    "stack": lambda p: cb.stack({"open": OPEN, "own": p}),
    "pickle": lambda p: pickle.loads(pickle.dumps(p)),
}


def described(problem):
    return [(str(note), note.kind, note.short) for note in problem.notes]


def test_the_record_says_what_became_of_unseen_pairs():
    complete = cb.estimate([[(0, 0), (0, 1), (1, 0), (1, 1), (0, None)]], 0.9, unseen="closed")
    assert [p.estimation.unseen for p in (CLOSED, OPEN, complete)] == ["closed", "open", None]
    assert WORLD.estimation is None


def test_a_panel_is_an_estimate():
    frame = pd.DataFrame({"id": 1, "t": range(5), "x": [0, 1, 1, 0, 1], "act": list("aabab")})
    columns = {"id": "id", "time": "t", "choice": "act", "state": {"x": None}}
    panel = cb.from_panel(frame, **columns, discount=0.9, unseen="closed")
    assert panel.estimation.unseen == "closed"


@pytest.mark.filterwarnings("ignore:The model was estimated")
def test_no_score_depends_on_the_notes():
    def score(problem):
        return cb.compare(problem, ["causal-maxent"]).log_likelihood["causal-maxent"]

    as_if_given = CLOSED.replace(mdp=CLOSED.mdp.replace(estimation=None), notes=CLOSED.notes)
    assert score(CLOSED.replace(notes=())) == score(CLOSED) != score(as_if_given)


@pytest.mark.parametrize("builder", BUILDERS)
def test_what_is_built_from_an_estimate_is_one_and_is_saved_as_one(builder, tmp_path):
    built = BUILDERS[builder](CLOSED)
    assert built.estimation.unseen == "closed"
    assert {note.kind for note in built.notes} == {note.kind for note in CLOSED.notes}
    cb.save(built, tmp_path)
    loaded = cb.load(tmp_path)
    assert loaded.estimation == built.estimation
    assert described(loaded) == described(built)


def test_another_model_drops_the_record_and_the_notes_on_the_estimate():
    noted = OPEN.replace(notes=[*OPEN.notes, "From May."], allow_impossible=True)
    for other in (WORLD.mdp, OPEN.mdp.replace(transitions=WORLD.mdp.transitions)):
        assert noted.replace(mdp=other).estimation is None
        assert noted.replace(mdp=other).notes == ("From May.",)
    assert noted.with_horizon(15, transitions=lambda step: WORLD.mdp).notes == ("From May.",)
    estimated_again = cb.estimate(LOG.select(range(9)), 0.8, unseen="open").mdp
    assert noted.replace(mdp=estimated_again).notes == ("From May.",)


def test_a_folder_read_with_other_transitions_forgets_the_saved_estimate(tmp_path):
    cb.save(CLOSED, tmp_path)
    assert cb.load(tmp_path, transitions=tmp_path / "transitions.csv").estimation is None
    (tmp_path / "transitions.csv").unlink()
    again = cb.load(tmp_path, estimate=True, unseen="open")
    assert again.estimation.unseen == "open"
    assert NoteKind.UNSEEN_CLOSED not in {note.kind for note in again.notes}


@pytest.mark.parametrize("problem", [CLOSED, OPEN, cb.stack({"a": OPEN, "b": CLOSED})])
def test_the_notes_of_format_2_are_read_into_the_field(problem, tmp_path):
    cb.save(problem, tmp_path)
    quoted = (note.replace('"', r"\u0022") for note in problem.notes)
    lines = ["format = 2", "discount = 0.9", *(f'# note: "{text}"' for text in quoted)]
    (tmp_path / "problem.toml").write_text("\n".join(lines))
    loaded = cb.load(tmp_path)
    assert loaded.estimation == problem.estimation
    assert described(loaded) == described(problem)


@pytest.mark.parametrize("value", ['"closed"', '{ unseen = "shut" }', '{ unsen = "open" }'])
def test_a_mistyped_record_is_refused(value, tmp_path):
    cb.save(WORLD, tmp_path)
    (tmp_path / "problem.toml").write_text(f"discount = 0.9\nestimation = {value}")
    with pytest.raises(cb.InputError, match=r"problem\.toml: estimation"):
        cb.load(tmp_path)


def test_a_note_is_its_text_and_keeps_its_fields_in_a_record():
    note = Note("Long, with details.", NoteKind.POOLS, "Short.")
    again = Note.from_record(note.record())
    assert np.array([note])[0] == f"{note}" == again == "Long, with details."
    assert (again.kind, again.short) == (NoteKind.POOLS, "Short.")
