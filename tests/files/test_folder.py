import contextlib
import random

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import random_mdp

import cvxbirl as cb
from cvxbirl.files.atomic import write_files

CLEAN = {
    "problem.toml": 'discount = 0.9\nterminal = ["NA"]\n',
    "transitions.csv": (
        "state,action,next_state,probability\n007,wait,007,0.25\n007,wait,café,0.75\n"
        "007,go,café,1\ncafé,go,NA,1\n"
    ),
    "features.csv": "state,Fuel\n007,1.5\ncafé,-2000\nNA,0\n",
    "demonstrations.csv": (
        "trajectory,step,state,action\na,0,007,wait\na,1,café,go\na,2,NA,\nb,0,007,go\n"
    ),
    "reward.csv": "state,action,reward\n007,wait,0.5\n007,go,1\ncafé,go,2\n",
    "policy.csv": "state,action\n007,go\ncafé,go\n",
    "initial.csv": "state,probability\n007,1\n",
}


def folder(path, **changes):
    path.mkdir(exist_ok=True)
    for name, text in CLEAN.items():
        change = changes.get(
            name.split(".")[0], changes.get("tables", str) if "csv" in name else str
        )
        (path / name).write_text(change(text), encoding="utf-8", newline="")
    return path


def contents(problem):
    mdp, demos, features = problem.mdp, problem.demos, problem.features
    parts = [mdp.states, mdp.actions, mdp.discount, mdp.terminal, mdp.initial, mdp.given.toarray()]
    parts += [features.names, features.given.toarray(), problem.reward, problem.policy]
    return [
        *parts,
        demos.names,
        demos.step,
        demos.state,
        demos.action,
        demos.next_state,
        demos.goals,
    ]


def lines(change):
    return lambda text: "\n".join(change(text.splitlines())) + "\n"


def swap(old, new):
    return lambda text: text.replace(old, new)


VARIANTS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": swap(",", "\t"),
    "spaces after commas": swap(",", ", "),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old Mac line ends": swap("\n", "\r"),
    "header case": lines(lambda rows: [rows[0].title().replace("_", " "), *rows[1:]]),
    "label case": lambda text: text if "next_state" in text else text.replace("go", "GO"),
    "column order": lines(lambda rows: [",".join(row.split(",")[::-1]) for row in rows]),
    "row order": lines(lambda rows: [rows[0], *rows[:0:-1]]),
    "blank rows": lambda text: text.replace("\n", "\n\n,\n"),
    "title": lambda text: "The state of each action,,\n\n" + text,
    "extra column": lines(lambda rows: [rows[0] + ",note", *(row + ",fine" for row in rows[1:])]),
    "saved index": lines(
        lambda rows: ["," + rows[0], *(f"{n},{row}" for n, row in enumerate(rows[1:]))]
    ),
    "reset index": lines(
        lambda rows: ["index," + rows[0], *(f"{n},{row}" for n, row in enumerate(rows[1:]))]
    ),
    "trailing separator": lines(lambda rows: [rows[0], *(row + "," for row in rows[1:])]),
    "percent and thousands": lambda text: text.replace("0.25", "25%").replace("-2000", '"-2,000"'),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_gives_the_clean_files_problem(variant, tmp_path):
    clean = cb.load(folder(tmp_path / "clean"))
    assert clean.mdp.states == ("007", "NA", "café")
    np.testing.assert_equal(
        contents(cb.load(folder(tmp_path / "other", tables=VARIANTS[variant]))), contents(clean)
    )


def test_parquet_and_data_frames_work_as_csv_does(tmp_path):
    clean, frames = cb.load(folder(tmp_path)), {}
    for path in tmp_path.glob("*.csv"):
        frames[path.stem] = frame = pd.read_csv(
            path, dtype={"state": str}, keep_default_na=False, na_values=[""]
        )
        duckdb.from_df(frame).write_parquet(str(path.with_suffix(".parquet")))
        path.unlink()
    np.testing.assert_equal(contents(cb.load(tmp_path)), contents(clean))
    frames["features"] = frames["features"].set_index("state")
    np.testing.assert_equal(
        contents(cb.from_tables(discount=0.9, terminal=["NA"], **frames)), contents(clean)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"demonstrations": swap("1,café", "1,cafe")},
            r'demonstrations.csv, line 3.*"cafe".*Did you mean "café"',
        ),
        (
            {"demonstrations": swap("a,1", "a,0")},
            "demonstrations.csv, line 3.*repeated from line 2",
        ),
        (
            {"demonstrations": swap("007,wait\na,1,café", "007,go\na,1,007")},
            "demonstrations.csv: 2 of 2 steps",
        ),
        (
            {"transitions": swap("go,NA", "go,pier")},
            'transitions.csv, line 5.*"pier"|terminal.*"NA"',
        ),
        (
            {"transitions": swap("go,café", "go,pier")},
            'transitions.csv, line 4.*"pier" has no actions',
        ),
        (
            {"transitions": swap("0.75", "0.825")},
            'line 2.*"007", action "wait" sum to 1.075.*"count"',
        ),
        ({"transitions": swap("007,go", "007,GO")}, 'line 4.*"GO" is also spelt "go"'),
        ({"transitions": swap("wait,café", "Wait,café")}, 'line 3.*"Wait" is also spelt "wait"'),
        ({"transitions": lambda text: text + "CAFÉ,wait,NA,1"}, 'line 6.*"CAFÉ" is also spelt'),
        ({"transitions": swap("0.75", "")}, "transitions.csv, line 3.*empty"),
        ({"transitions": swap("0.75", "0,75")}, "transitions.csv, line 3.*more cells"),
        ({"transitions": swap("next_state", "to")}, 'no column "next_state"'),
        (
            {"features": lambda text: text + "007,2\n"},
            'features.csv, line 5.*"007".*two different values',
        ),
        ({"features": swap("1.5", "1..5")}, r'features.csv, line 2.*"1\.\.5"'),
        ({"features": swap("1.5", "nan")}, "features.csv, line 2"),
        ({"features": swap("1.5", '"1,500"')}, "features.csv, line 2.*ambiguous"),
        ({"features": swap("007,1.5\n", "")}, 'features.csv has no row for state "007"'),
        (
            {"policy": swap("café,go", "café,wait")},
            'policy.csv.*"café", action "wait" is unavailable',
        ),
        ({"problem": swap("discount", "discont")}, 'problem.toml.*"discont".*"discount"'),
        ({"problem": lambda text: text + "format = 4"}, "Upgrade"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(changes, message, tmp_path):
    with pytest.raises(cb.InputError, match=message):
        cb.load(folder(tmp_path, **changes))


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        ("007;1.125;01.02.2024\ncafé;0.5;", [1.125, 0.5]),
        ("007;1.125;x\ncafé;0,5;", [1125, 0.5]),
        ("007;1,125;0,5\ncafé;2.5;", [1125, 2.5]),
        ("007;1,125;0.5\ncafé;2;", None),
        ("007;1,125;0,5\ncafé;2;", None),
        ("007;1.000.000;\ncafé;2 500,5;", [1e6, 2500.5]),
        ("007;1.125;01.02.2024\ncafé;2;", None),
    ],
)
def test_a_decimal_mark_is_taken_from_its_own_column_and_never_guessed(rows, values, tmp_path):
    folder(tmp_path, reward=lambda _: "state;reward;note\n" + rows)
    if values is None:
        with pytest.raises(cb.InputError, match="ambiguous"):
            cb.load(tmp_path)
    else:
        assert cb.load(tmp_path).reward[[0, 2]].tolist() == values


def test_a_gap_in_the_steps_is_no_transition(tmp_path):
    log = "trajectory,step,state,action\na,0,café,go\na,5,007,go\n"
    assert cb.load(folder(tmp_path, demonstrations=lambda _: log)).demos.next_state.tolist() == [
        -1,
        -1,
    ]
    folder(tmp_path, demonstrations=lambda _: log.replace("a,5", "a,1"))
    assert cb.load(tmp_path, allow_impossible=True).demos.next_state.tolist() == [0, -1]


def test_fractions_stay_exact_through_saving_and_proofs(tmp_path):
    moves = [
        ("s", "a", "s", "1/3"),
        ("s", "a", "t", "2/3"),
        ("s", "b", "s", "1/6"),
        ("s", "b", "t", "5/6"),
    ]
    table = pd.DataFrame(moves, columns=["state", "action", "next_state", "probability"])
    cb.save(cb.from_tables(table, discount=1, terminal=["t"]), tmp_path)
    for action in (0, 1):  # both are worth exactly -6
        assert (
            cb.certify(cb.load(tmp_path).mdp, [[-4, -5], [0, 0]], [action, 0], tolerance=0).verdict
            == "optimal"
        )


def test_a_reward_table_may_depend_on_the_next_state(tmp_path):
    table = (
        "state,action,next_state,reward\n007,wait,007,4\n007,wait,café,8\n007,go,café,1\n"
        "café,go,NA,2\n"
    )
    assert cb.load(folder(tmp_path, reward=lambda _: table)).reward[0].tolist() == [1, 7]


def test_a_model_is_estimated_only_when_asked(tmp_path):
    (folder(tmp_path) / "transitions.csv").unlink()
    with pytest.raises(cb.InputError, match="--estimate"):
        cb.load(tmp_path)
    problem = cb.load(tmp_path, estimate=True, unseen="closed", policy=None)
    assert problem.mdp.available.sum() == 3 and "2 observed steps" in problem.notes[0]


AWKWARD = [
    "=1+1",
    "'=x",
    "-1",
    "+a",
    "@b",
    " pad ",
    "x '",
    "'",
    "NA",
    "007",
    "7",
    "7.0",
    "a",
    "A",
    "a,b",
    '"',
    "<b>x</b>",
    "[red]",
    "state",
    "index",
    "1;2",
]
labels = st.sampled_from(AWKWARD) | st.text(
    st.characters(codec="utf-8", exclude_characters="\0\r\n"), min_size=1, max_size=4
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 999), *(st.lists(labels, min_size=n, max_size=n, unique=True) for n in (5, 3, 2))
)
def test_save_then_load_gives_the_same_problem(tmp_path_factory, seed, states, actions, names):
    rng, path = np.random.default_rng(seed), tmp_path_factory.getbasetemp() / "round-trip"
    mdp = random_mdp(rng, terminal=seed % 2).replace(
        states=states, actions=actions, initial=rng.dirichlet(np.ones(5))
    )
    shape = mdp.shape if seed % 3 else (5,)
    demos = cb.sample(mdp, mdp.uniform_policy, 12, 4, rng)
    demos = demos.replace(goals=np.full(12, 0 if seed % 2 else -1))
    features = (rng.standard_normal((*shape, 2)), names) if seed % 5 else (None, None)
    problem = cb.Problem(
        mdp, demos, *features, rng.standard_normal(shape), mdp.uniform_policy if seed % 4 else None
    )
    cb.save(problem, path)
    np.testing.assert_equal(contents(cb.load(path)), contents(problem))
    for table in path.glob("*.csv"):
        cells = pd.read_csv(table, header=None, dtype=str, keep_default_na=False).to_numpy().ravel()
        assert not any(cell.startswith(("=", "@", "+a")) for cell in cells)


def test_damaged_files_yield_only_our_own_errors(tmp_path):
    dice, loaded = random.Random(0), 0
    scraps = [
        b"",
        b",",
        b"\n",
        b'"',
        b";",
        b"\0",
        b"\xff",
        b"-",
        b"1e999",
        b"/0",
        b"[",
        b"=",
        b"state",
        b"%",
        b"'",
        b"9" * 400,
    ]
    for _ in range(600):
        path = folder(tmp_path) / dice.choice(list(CLEAN))
        data = path.read_bytes()
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(data) + 1)
            data = data[:at] + dice.choice(scraps) + data[at + dice.choice([0, 1, 5, 500]) :]
        path.write_bytes(data)
        with contextlib.suppress(cb.InputError):
            loaded += bool(cb.load(tmp_path))
    assert 0 < loaded < 300


def test_an_interrupted_write_leaves_the_earlier_files(tmp_path):
    def interrupt(stream):
        stream.write("half")
        raise KeyboardInterrupt

    write_files({tmp_path / "a": "old", tmp_path / "b": "old"})
    with pytest.raises(KeyboardInterrupt):
        write_files({tmp_path / "a": "new", tmp_path / "b": interrupt})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old", "b": "old"}
