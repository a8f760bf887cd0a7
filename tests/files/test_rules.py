"""The rules on labels, missing values and unread columns, in every table that shares them."""

import json

import gymnasium
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import cvxbirl as cb
from cvxbirl.cli.app import app
from cvxbirl.fitting.parsing import parse_prior
from cvxbirl.model.preferences import SIDES, Preferences


def frame(text):
    header, *rows = (line.split() for line in text.split("/"))
    return pd.DataFrame(rows, columns=header)


TABLES = {
    "panel": frame("van when depot did/x 0 n keep/x 1 n keep/x 2 s renew/x 3 n keep"),
    "links": frame("link from to km/in o a 1/p a b 2/q a b 3/out b c 1"),
    "trips": frame("trip step link/x 0 in/x 1 p/x 2 out/y 0 in/y 1 q/z 0 in/z 1 p"),
    "turns": frame("from_link to_link left/p out 1"),
    "transitions": frame("state action next_state probability/s a s 1/s b s 1"),
    "demonstrations": frame("trajectory step state action/x 0 s a/x 1 s a/x 2 s b/x 3 s a"),
    "compared": frame("trajectory state action/y s b"),
    "preferences": frame("better worse/x y"),
    "features": frame("state action cost/s a 1/s b 0"),
    "reward": frame("state reward/s 1"),
    "policy": frame("state action/s a"),
    "initial": frame("state probability/s 1"),
}
NETWORK = ("links", "trips", "turns")


def read(name, table):
    tables = TABLES | {name: table}
    if name == "panel":
        columns = {"id": "van", "time": "when", "choice": "did", "state": {"depot": None}}
        return cb.from_panel(table, **columns, discount=0.9, unseen="open")
    if name == "log":
        return cb.from_tables(demonstrations=table, discount=0.9, estimate=True, unseen="open")
    if name in NETWORK:
        return cb.from_network(*map(tables.get, NETWORK))
    return cb.from_tables(**{k: tables[k] for k in tables.keys() - {"panel", *NETWORK}}, discount=0)


def with_cell(name, column, row, change):
    table = TABLES["demonstrations" if name == "log" else name].copy()
    table.loc[row, column] = change(table.loc[row, column])
    return table


LABELS = [
    *(("panel", column) for column in ("van", "depot", "did")),
    *(("log", column) for column in ("trajectory", "state", "action")),
    ("links", "from"),
    ("links", "to"),
]


@pytest.mark.parametrize("slip", [str.upper, "{}.".format])
@pytest.mark.parametrize(("name", "column"), LABELS)
def test_a_stray_spelling_is_refused_at_its_row(name, column, slip):
    with pytest.raises(cb.InputError, match=r"row 1: .* is also spelt"):
        read(name, with_cell(name, column, 1, slip))


@pytest.mark.parametrize("word", ["NULL", "NaN", "#N/A"])
@pytest.mark.parametrize(("name", "column"), [*LABELS, ("trips", "trip")])
def test_a_word_for_missing_is_no_label(name, column, word):
    with pytest.raises(cb.InputError, match=f'row 1: "{column}" is "{word}", which means missing'):
        read(name, with_cell(name, column, 1, lambda _: word))


@pytest.mark.parametrize(("name", "column"), [("panel", "did"), ("log", "action")])
def test_a_last_choice_that_is_missing_is_none(name, column):
    problem = read(name, with_cell(name, column, 3, lambda _: "NULL"))
    assert problem.mdp.n_actions == 2 and problem.counts.sum() == 3


def test_what_a_program_does_to_a_label_makes_no_second_one():
    accents = TABLES["panel"].assign(did=["caf\xe9", "cafe\u0301", "tea", "tea"])
    assert read("panel", accents).counts.sum(axis=0).tolist() == [2, 2]
    floats = TABLES["panel"].assign(van="7.0", did=["0.0", "1.0", "0.0", ""])
    problem = read("panel", floats)
    assert problem.mdp.actions == ("0", "1") and problem.demos.names == ("7",)


def test_a_rare_choice_is_noted():
    panel = pd.DataFrame({"van": "x", "when": range(400), "depot": "n", "did": "keep"})
    panel.loc[7, "did"] = "kepe"
    assert '"kepe" is chosen in only 1 of 400 rows' in read("panel", panel).notes[0]


def test_names_that_differ_in_case_are_two_if_they_share_a_step():
    trips = TABLES["trips"].replace({"y": "X"})
    assert read("trips", trips).demos.names == ("X", "x", "z")
    with pytest.raises(cb.InputError, match='row 2: the trip "X" is also spelt "x"'):
        read("trips", with_cell("trips", "trip", 2, str.upper))


@pytest.mark.parametrize("name", TABLES)
def test_an_unread_column_is_noted_or_if_it_may_change_the_answer_refused(name):
    table = TABLES[name]
    assert not [note for note in read(name, table.assign(blank=None)).notes if "not read" in note]
    note = f'{name}: these columns are not read: "Remark".'
    assert note in read(name, table.assign(Remark="fine")).notes
    for column in ("is_last", "tie", "sample_weight"):
        with pytest.raises(cb.InputError, match=f'{name}: the column "{column}" is not read'):
            read(name, table.assign(**{column.title(): "yes"}))


def test_the_tables_of_a_forecast_follow_the_same_rules(tmp_path):
    cb.save(cb.from_network(TABLES["links"], TABLES["trips"]), tmp_path / "roads")

    def forecast(option, text):
        (tmp_path / "t.csv").write_text(text)
        arguments = [str(tmp_path / "roads"), f"--{option}", str(tmp_path / "t.csv"), "--json"]
        return json.loads(CliRunner().invoke(app, ["forecast", *arguments]).stdout)

    flows = pd.DataFrame(forecast("closures", "state\np\n")["table"]).groupby("state").flow.sum()
    assert "p" not in flows and flows["q"] == pytest.approx(1)
    for option, text in {
        "closures": "state,{}\np,1\n",
        "weights": "feature,weight,{}\nkm,-1,1\n",
        "demand": "state,goal,count,{}\nin,junction c,5,1\n",
    }.items():
        notes = forecast(option, text.format("year"))["notes"]
        assert 't.csv: these columns are not read: "year".' in notes
        assert '"freq" is not read' in forecast(option, text.format("freq"))["error"]
    blank = forecast("demand", "state,goal,count\nin,junction c,5\np,,5\n")
    assert 'line 3: "goal" is missing' in blank["error"]


@pytest.mark.parametrize(
    "flags",
    [
        {"terminal": [0, 1, 0, 0], "timeout": [0, 0, 0, 1]},
        {"terminals": [0, 1, 0, 0], "episode_terminals": [0, 1, 0, 1]},
    ],
)
def test_the_flags_of_other_tools_are_read(flags):
    problem = read("log", frame("state action/a go/b go/a go/a go").assign(**flags))
    assert problem.demos.trajectory.tolist() == [0, 0, 1, 1]
    assert problem.demos.next_state.tolist() == [1, 2, 0, -1]


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_environments_resets_are_not_taken_for_moves(mode, n_envs):
    envs = gymnasium.make_vec(
        "FrozenLake-v1", n_envs, vector_kwargs={"autoreset_mode": mode}, max_episode_steps=3
    )
    state, _ = envs.reset(seed=0)
    rows = []
    for action in np.random.default_rng(0).integers(4, size=(600, n_envs)):
        arrival, _, terminated, truncated, info = envs.step(action)
        final = np.where(info.get("_final_obs", False), info.get("final_obs"), arrival)
        rows += zip(state, action, arrival, terminated, truncated, final)
        state = arrival
    log = pd.DataFrame(
        rows, columns=["state", "action", "next_state", "terminated", "truncated", "final"]
    )
    with pytest.raises(cb.InputError, match="An automatic reset writes such rows"):
        read("log", log)
    ended = (log.terminated | log.truncated).shift(n_envs, fill_value=False)
    mended = log[~ended] if mode == "NextStep" else log.assign(next_state=log.final)
    demos = read("log", mended).demos
    assert len(demos.state) == len(mended)


def test_episodes_may_stop_where_they_start():
    log = frame("state action next_state truncated" + "/a go b 0/b go a 1" * 50)
    assert len(read("log", log).demos) == 50


ENDING = frame("state action next_state probability/s wait s 1/s go e 1")


@pytest.mark.parametrize(
    ("lines", "endless"),
    [
        ("", None),
        ("format = 3", None),
        ("format = 1", "forbidden"),
        ("format = 2", "forbidden"),
        ('endless = "allowed"', "allowed"),
        ('format = 1\nendless = "allowed"', "allowed"),
    ],
)
def test_only_a_released_format_forbids_never_ending_by_itself(lines, endless, tmp_path):
    ENDING.to_csv(tmp_path / "transitions.csv")
    (tmp_path / "problem.toml").write_text(f'discount = 1\nterminal = ["e"]\n{lines}')
    assert cb.load(tmp_path).mdp.endless == endless
    assert cb.load(tmp_path, endless="allowed").mdp.endless == "allowed"


def test_every_builder_takes_endless():
    options = {"discount": 1, "endless": "allowed"}
    log = frame("state action/s wait/s go/e NA")
    panel = {"id": "van", "time": "when", "choice": "did", "state": {"depot": None}}
    models = [
        cb.from_tables(ENDING, terminal="e", **options).mdp,
        cb.from_tables(demonstrations=log, terminal="e", estimate=True, **options).mdp,
        cb.estimate([[(0, 0), (0, 1), (1, None)]], terminal=[1], **options).mdp,
        cb.from_panel(TABLES["panel"][:3], **panel, final="renew", unseen="open", **options).mdp,
        cb.from_gymnasium(gymnasium.make("FrozenLake-v1"), **options)[0],
        cb.from_mdptoolbox([np.eye(2), [[0, 1], [0, 1]]], [0, 1], terminal=[1], **options)[0],
    ]
    assert [mdp.endless for mdp in models] == ["allowed"] * 6
    assert read("links", TABLES["links"]).mdp.endless == "forbidden"


def test_labels_that_tables_refuse_are_saved_and_loaded(tmp_path):
    words = ["NULL", "null", "a", "A", "#N/A"]
    mdp = cb.MDP(np.full((5, 5, 5), 0.2), 0.9, states=words, actions=words)
    demos = cb.Demonstrations([[(n, n), (n, None)] for n in range(5)], names=words)
    demos = demos.replace(step=np.arange(5))
    sides = (cb.Demonstrations([[(0, n)]], names=[name]) for n, name in enumerate(SIDES))
    names = ["weight", "tie", "terminal"]
    problem = cb.Problem(mdp, demos, np.eye(5, 3), names, preferences=Preferences(*sides))
    cb.save(problem, tmp_path)
    loaded = cb.load(tmp_path)
    assert (loaded.mdp.states, loaded.mdp.actions) == (mdp.states, mdp.actions)
    assert loaded.feature_names == tuple(names) and loaded.notes == ()
    decisions = zip(loaded.demos.names, loaded.demos.action, loaded.demos.next_state)
    assert set(decisions) == {(word, n, n) for n, word in enumerate(words)}
    assert loaded.preferences.better.names == ("better",)


def test_a_folder_reads_a_compressed_table_unless_it_was_saved_without_it(tmp_path):
    ENDING.to_csv(tmp_path / "transitions.csv.gz")
    frame("state reward/s 3").to_stata(tmp_path / "reward.dta", write_index=False)
    (tmp_path / "problem.toml").write_text('discount = 0.9\nterminal = ["e"]')
    problem = cb.load(tmp_path)
    assert problem.reward.tolist() == [0, 3]
    cb.save(problem.replace(reward=None), tmp_path)
    assert (tmp_path / "reward.dta").exists() and cb.load(tmp_path).reward is None
    assert cb.load(tmp_path).notes[0].startswith("reward.dta is not read")


def test_a_huge_number_or_deep_nesting_is_refused(tmp_path):
    fit = cb.fit(read("trips", TABLES["trips"]), "causal-maxent")
    fit.save(tmp_path / "fit.json")
    record = json.loads((tmp_path / "fit.json").read_text())
    record["weights"]["km"] = 10**400
    (tmp_path / "fit.json").write_text(json.dumps(record))
    (tmp_path / "study.json").write_text("[" * 10**5)
    np.savez(tmp_path / "draws.npz", header=np.frombuffer(b"[" * 10**5, np.uint8))
    huge = TABLES["reward"].assign(reward=pd.Series([10**400], dtype=object))
    for call, message in (
        (lambda: parse_prior(f"gaussian({10**400})"), "past the limit"),
        (lambda: cb.load_fit(tmp_path / "fit.json"), "not a readable fit"),
        (lambda: cb.methods.boltzmann(beta=10**400), "beta must be"),
        (lambda: cb.MDP([[[10**400]]], 0.9), "real numbers"),
        (lambda: cb.load_sweep(tmp_path), "damaged"),
        (lambda: cb.load_draws(tmp_path), "not a readable draws file"),
        (lambda: read("reward", huge), 'row 0: .*"reward"'),
    ):
        with pytest.raises(cb.InputError, match=message):
            call()
