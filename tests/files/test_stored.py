"""The reader and the guard that all stored formats share."""

import json
from contextlib import contextmanager

import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.files import atomic, stored
from cvxbirl.files.folder import PROBLEM

THING = stored.StoredFormat(
    "thing", "thing.json", 2, "Make another.", ("reward.csv", "extra.csv"), rivals=(PROBLEM,)
)
CONTENTS = {"reward.csv": "ours", "thing.json": '{"format": 2, "size": 3}'}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def size(record):
    return record["size"]


def test_a_save_replaces_all_of_an_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    THING.write_folder(tmp_path, CONTENTS | {"extra.csv": "ours"})
    THING.write_folder(tmp_path, CONTENTS)
    assert names(tmp_path) == ["mine.csv", "reward.csv", "thing.json"]
    assert THING.read_json(tmp_path, size) == THING.read_json(tmp_path / "thing.json", size) == 3


def test_a_file_that_appears_while_a_save_waits_for_the_lock_is_kept(tmp_path, monkeypatch):
    @contextmanager
    def after_another_writer(head):
        (tmp_path / "extra.csv").write_text("mine")
        with atomic.locked(head):
            yield

    monkeypatch.setattr(stored, "locked", after_another_writer)
    with pytest.raises(cb.InputError, match=r"holds no thing.*extra\.csv"):
        THING.write_folder(tmp_path, CONTENTS)
    assert names(tmp_path) == ["extra.csv"]


def test_a_folder_of_a_format_with_the_same_names_is_refused(tmp_path):
    cb.save(cb.worlds.gridworld(4), tmp_path)
    with pytest.raises(cb.InputError, match="is a problem folder"):
        THING.write_folder(tmp_path, CONTENTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 3}', "format 3, but this cvxbirl reads formats 1 to 2. Upgrade"),
        ('{"format": 1}', "not a readable thing.*KeyError.*Make another"),
        ('{"format": 1', "not a readable thing"),
        ("[1]", "not a readable thing"),
    ],
)
def test_damage_and_a_later_format_are_told_apart(text, message, tmp_path):
    (tmp_path / "thing.json").write_text(text)
    with pytest.raises(cb.InputError, match=message):
        THING.read_json(tmp_path, size)


def test_arrays_are_read_back_with_their_header(tmp_path):
    header = json.loads(CONTENTS["thing.json"])
    path = tmp_path / "thing.npz"
    atomic.write_files({path: stored.arrays_writer(header, {"x": np.arange(3)})})
    read = THING.read_arrays(path, lambda header, arrays: (header, arrays["x"].tolist()))
    assert read == (header, [0, 1, 2])
