import zipfile
from decimal import Decimal

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app

MOVES = ["state", "action", "next_state", "probability"]
RING = pd.DataFrame([(0, "x", 1, 1), (1, "x", 2, 1), (2, "x", 0, 1)], columns=MOVES)
COSTS = pd.DataFrame({"state": [0, 1, 2], "cost": [5.0, 6.0, 8.0]})
BIG = 617700169958031359


def on_ring(**tables):
    return cb.from_tables(RING, discount=0.9, **tables)


def values(problem):
    return dict(zip(problem.feature_names, problem.features.given.toarray().T.tolist()))


@pytest.mark.parametrize(
    "columns",
    [
        {"level_1": [1, 0, 0], "level_2": [0, 1, 1]},
        {"level_0": [0, 1, 2], "level_1": [2, 1, 0]},
        {"level_0": [1, 0, 0]},
        {"index": [1.5, 2, 3], "Level 3": [0, 1, 2]},
    ],
)
def test_a_feature_with_a_name_like_an_index_is_kept(columns):
    assert values(on_ring(features=COSTS.assign(**columns))) == {"cost": [5, 6, 8], **columns}


def test_saved_indices_are_not_features(tmp_path):
    text, parquet = tmp_path / "features.csv", tmp_path / "features.parquet"
    COSTS.set_axis([7, 3, 3]).to_csv(text)
    COSTS.set_axis([7, 3, 3]).to_parquet(parquet)
    for source in (
        text,
        parquet,
        pd.read_csv(text).reset_index().reset_index(),
        duckdb.read_csv(str(text)).df(),
        duckdb.from_df(COSTS.reset_index(names="")).df(),
        COSTS.reset_index(names="__null_dask_index__"),
        pl.from_pandas(COSTS).with_row_index(),
    ):
        assert values(on_ring(features=source)) == {"cost": [5, 6, 8]}


def test_a_parquet_index_that_is_only_metadata_is_read(tmp_path):
    path = tmp_path / "features.parquet"
    COSTS[["cost"]].set_axis(pd.RangeIndex(2, -1, -1, name="state")).to_parquet(path)
    assert values(on_ring(features=path)) == {"cost": [8, 6, 5]}


def test_large_ids_keep_every_digit(tmp_path):
    model = pd.DataFrame([("s", str(BIG), "s", 1), ("s", str(BIG + 1), "s", 1)], columns=MOVES)
    log, ids = pd.DataFrame({"state": ["s", "s"]}), [BIG + 1, None]
    log.assign(action=[Decimal(BIG + 1), None]).to_parquet(tmp_path / "log.parquet")
    for source in (
        log.assign(action=pd.array(ids, "Int64")),
        log.assign(action=pd.array(ids, "int64[pyarrow]")),
        log.assign(action=pd.Categorical(pd.array(ids, "Int64"))),
        pl.DataFrame({"state": ["s", "s"], "action": ids}),
        tmp_path / "log.parquet",
    ):
        problem = cb.from_tables(model, discount=0.9, demonstrations=source)
        assert problem.counts.tolist() == [[0, 1]]
    with pytest.raises(cb.InputError, match=r"row 0.*float too large"):
        cb.from_tables(model, discount=0.9, demonstrations=log.assign(action=ids))


def test_a_number_among_text_is_not_read_with_the_texts_mark():
    reward = COSTS.assign(reward=[1.125, "0,5", "1.125"])
    assert on_ring(reward=reward).reward.tolist() == [1.125, 0.5, 1125]


def test_a_header_may_break_inside_quotes(tmp_path):
    path = tmp_path / "features.csv"
    path.write_text('A "title\nstate,"fuel\nused",note\n0,1,"two\nlines"\n1,2,\n2,3,\n')
    assert values(on_ring(features=path)) == {"fuel used": [1, 2, 3]}
    path.write_text(path.read_text().replace("2,3", "2,x"))
    with pytest.raises(cb.InputError, match="line 7"):
        on_ring(features=path)


def test_spaces_may_separate_a_table_below_a_title(tmp_path):
    path = tmp_path / "features.csv"
    path.write_text("Each state\nstate cost\n0 5\n1 6\n2 8\n")
    assert values(on_ring(features=path)) == {"cost": [5, 6, 8]}


def test_a_missing_column_is_told_the_columns_found(tmp_path):
    (tmp_path / "t.csv").write_text("A model\nidstatefrom;idaction;idstateto;probability\n0;0;0;1")
    with pytest.raises(cb.InputError, match=r'no column "state".*"idstatefrom", "idaction"'):
        cb.from_tables(tmp_path / "t.csv", discount=0.9)


@pytest.mark.parametrize(
    ("chances", "accepted"),
    [
        (["0.333333"] * 3, True),
        ([0.167] * 6, True),
        (["16,7%"] * 6, True),
        (["0.5", "1/6", "0.333"], True),
        ([0.7, 0.1, 0.1], False),
        (["0.33"] * 3, False),
        (["0.3332"] * 3, False),
        (["0.111"] * 8 + ["0.107"], False),
        (["0.0101"] * 97 + ["0.0103"], False),
        (["0.0497"] * 20, False),
    ],
)
def test_probabilities_may_miss_one_by_their_rounding(chances, accepted):
    size = len(chances)
    rows = [(s, a, t, chances[t]) for s in range(size) for a in (0,) for t in range(size)]
    loops = pd.DataFrame([(s, a, s, 1) for s in range(size) for a in range(size)], columns=MOVES)
    spread = {"probability": pd.Series(chances, dtype=object)}
    initial = pd.DataFrame({"state": range(size)} | spread)
    policy = pd.concat(
        pd.DataFrame({"state": s, "action": range(size)} | spread) for s in range(size)
    )
    for read in (
        lambda: cb.from_tables(pd.DataFrame(rows, columns=MOVES), discount=0).mdp.transitions[[0]],
        lambda: cb.from_tables(loops, discount=0, initial=initial).mdp.start,
        lambda: cb.from_tables(loops, discount=0, policy=policy).policy[0],
    ):
        if accepted:
            assert read().sum() == pytest.approx(1, abs=1.1e-6)
        else:
            with pytest.raises(cb.InputError, match="sum to"):
                read()


def test_a_reward_column_in_the_transitions_is_averaged_unless_there_is_a_table():
    rows = [("s", "a", "s", 0.25, 0), ("s", "a", "s", 0.75, 10), ("s", "b", "s", 1, 0.1)]
    table = pd.DataFrame(rows, columns=[*MOVES, "reward"])
    assert cb.from_tables(table, discount=0.9).reward.tolist() == [[7.5, 0.1]]
    other = pd.DataFrame({"state": ["s"], "reward": [3]})
    assert cb.from_tables(table, discount=0.9, reward=other).reward.tolist() == [3]


def test_an_ending_marked_in_the_transitions_must_be_terminal():
    table = RING.assign(done=[False, True, True])
    with pytest.raises(cb.InputError, match=r'row 1.*"2", which is not terminal'):
        cb.from_tables(table, discount=0.9)
    assert cb.from_tables(table, discount=0.9, terminal=2).mdp.terminal.tolist() == [2]


@pytest.mark.parametrize("blank", [None, "", "NA", -np.inf])
def test_a_feature_may_be_blank_only_on_an_unavailable_pair(blank):
    model = pd.DataFrame(
        [("s", "a", "e", 1), ("s", "b", "e", 1), ("u", "a", "e", 1)], columns=MOVES
    )
    pairs = pd.DataFrame({"state": list("ssuu"), "action": list("abab")})
    options = {"discount": 1, "terminal": "e"}
    problem = cb.from_tables(model, features=pairs.assign(x=[1, 3, 2, blank]), **options)
    assert values(problem) == {"x": [0, 0, 1, 3, 2, 0]}
    with pytest.raises(cb.InputError, match=r'row 2.*"x"'):
        cb.from_tables(model, features=pairs.assign(x=[1, 3, blank, 0]), **options)


SHEETS = {
    "Problem": [["Van study"], ["Key", "Value"], ["Discount", 0.9], ["terminal", "sold, 9"]],
    "Transitions": [
        ["Each month"],
        [],
        [None, "State", "Action", "Next state", "Probability"],
        [None, 1, "drive", 1, "2/3"],
        [None, 1, "drive", 9, 1 / 3],
        [None, 1, "sell", "sold", 1],
    ],
    "features": [["state", "action", "fuel\nused"], [1, "drive", -1.125], [1, "sell", 0]],
    "demonstrations": [["state", "action"], [1, "drive"], [1, "sell"], ["sold"], [1, "sell"]],
    "reward": [["state", "reward"], [1, -1]],
    "policy": [["state", "action"], [1, "sell"]],
    "my charts": [["anything"]],
}


def workbook(path, **changes):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in (SHEETS | changes).items():
        sheet = book.create_sheet(name) if rows else None
        for row in rows or ():
            sheet.append(row)
    book.save(path / "study.xlsx")
    return path / "study.xlsx"


def test_a_workbook_is_a_problem(tmp_path):
    problem = cb.load(workbook(tmp_path))
    assert problem.mdp.states == ("1", "9", "sold") and problem.mdp.terminal.tolist() == [1, 2]
    np.testing.assert_allclose(problem.mdp.transitions[[0]].toarray(), [[2 / 3, 1 / 3, 0]])
    assert values(problem)["fuel used"][:2] == [-1.125, 0]
    assert problem.counts[0].tolist() == [1, 2] and not problem.notes
    renamed = workbook(tmp_path, reward=None, rewards=SHEETS["reward"])
    assert '"rewards" is not read' in cb.load(renamed).notes[0]


def test_commands_take_a_workbook_and_never_write_over_it(tmp_path):
    path, proof = str(workbook(tmp_path)), str(tmp_path / "proof.json")
    for arguments in (
        ["fit", path, "--method", "causal-maxent"],
        ["certify", path, "--out", proof],
        ["verify", proof, "--problem", path],
        ["explain", path],
    ):
        assert CliRunner().invoke(app, arguments).exit_code == 0
    assert "input" in CliRunner().invoke(app, ["certify", path, "--out", path]).output
    assert cb.load(path).mdp.n_states == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Problem": None}, 'no sheet "problem"'),
        ({"Problem": [["discont", 0.9]]}, 'sheet "Problem", row 1.*Did you mean "discount"'),
        ({"Problem": [["discount", "high"]]}, 'row 1: the discount "high" is not a number'),
        ({"reward": [["state", "reward"], [], [1, "#DIV/0!"]]}, 'sheet "reward", row 3: "#DIV/0!"'),
        ({"policy": [["state", "choice"], [1, "sell"]]}, 'no column "action".*"choice"'),
    ],
)
def test_a_fault_in_a_workbook_is_named_with_its_sheet(changes, message, tmp_path):
    with pytest.raises(cb.InputError, match=message):
        cb.load(workbook(tmp_path, **changes))


def test_a_damaged_workbook_is_refused(tmp_path):
    path = workbook(tmp_path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(cb.InputError, match="cannot be read as a workbook"):
        cb.load(path)


def edited(path, edit):
    book = openpyxl.load_workbook(path)
    edit(book)
    book.save(path)
    return path


def with_xml(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))
    return path


def test_a_formula_is_read_only_if_it_was_calculated(tmp_path):
    def stored(value):
        path = workbook(tmp_path, reward=[["state", "reward"], [1, 777]])
        return with_xml(path, b"<v>777</v>", b"<f>1-3</f>" + value)

    assert cb.load(stored(b"<v>-2</v>")).reward[0] == -2
    for stand_in in (b"", b"<v/>", b"<v></v>", b"<v>0</v>"):
        with pytest.raises(cb.InputError, match=r'"reward": the formula in B2 has no stored'):
            cb.load(stored(stand_in))
    with pytest.raises(cb.InputError, match="B2 has no stored"):
        cb.load(workbook(tmp_path, reward=[["state", "reward"], [1, "=1-3"]]))
    saved_by_excel = with_xml(stored(b"<v>0</v>"), b'fullCalcOnLoad="1"', b"")
    assert cb.load(saved_by_excel).reward[0] == 0


def test_a_merged_cell_stands_in_every_row_that_it_covers(tmp_path):
    def merge(book):
        for cells in ("A1:C1", "A3:A5", "C3:C4"):
            book["demonstrations"].merge_cells(cells)

    log = [["Log"], ["trajectory", "state", "action"], *[["a", 1, "drive"]] * 2, ["a", 1, "sell"]]
    problem = cb.load(edited(workbook(tmp_path, demonstrations=log), merge))
    assert problem.demos.names == ("a",) and problem.counts[0].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda book: setattr(book["reward"], "sheet_state", "hidden"), '"reward" is hidden'),
        (lambda book: book["reward"].cell(6000, 16384, " "), "as far as cell XFD6000"),
        (lambda book: book["reward"].cell(1048576, 9, " "), "as far as cell I1048576"),
    ],
)
def test_a_hidden_table_or_a_stray_far_cell_is_refused(edit, message, tmp_path):
    with pytest.raises(cb.InputError, match=message):
        cb.load(edited(workbook(tmp_path), edit))


def test_a_polars_frame_keeps_its_names_and_may_hold_any_type():
    frame = pl.DataFrame({"": [0, 1, 2], "state": [0, 1, 2], "x": [5, 6, 8], "X": [1, 1, 0]})
    frame = frame.with_columns(
        pl.col("x").cast(pl.Int128), nothing=pl.lit(None), tags=pl.Series([["a"], [], ["b", "c"]])
    )
    assert values(on_ring(features=frame)) == {"x": [5, 6, 8], "X": [1, 1, 0]}


@pytest.mark.parametrize("name", ["f.csv.gz", "f.csv.bz2", "f.csv.xz", "f.dta", "f.parquet"])
def test_compressed_and_binary_tables_are_read_unless_cut_short(name, tmp_path):
    path = tmp_path / name
    {".dta": COSTS.to_stata, ".parquet": COSTS.to_parquet}.get(path.suffix, COSTS.to_csv)(path)
    assert values(on_ring(features=path)) == {"cost": [5, 6, 8]}
    whole = path.read_bytes()
    for size in (10, len(whole) // 2):
        path.write_bytes(whole[:size])
        with pytest.raises(cb.InputError, match=f"{name} cannot be read"):
            on_ring(features=path)
