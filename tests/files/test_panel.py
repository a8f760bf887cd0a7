import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracles import DATA, dense, needs_data

import cvxbirl as cb
from cvxbirl.model.fingerprint import fingerprint

PANEL = pd.DataFrame(
    {
        "van": list("aaaabbbb"),
        "when": [0, 1, 2, 3, 1, 2, 4, 5],
        "miles": [0, 10, 25.5, 3, 12, 30, 1, 14],
        "did": ["keep", "keep", "renew", "keep", "keep", "renew", "keep", None],
    }
)


def costs(cells, choice):
    return {"price": -1} if choice == "renew" else {"upkeep": -cells["miles"]}


def build(frame=PANEL, **changes):
    options = {"state": {"miles": [0, 10, 20, 30]}, "discount": 0.9, "features": costs} | changes
    return cb.from_panel(frame, id="van", time="when", choice="did", **options)


def test_rows_in_any_order_are_binned_and_stored_whole(tmp_path):
    problem = build(PANEL.sample(frac=1, random_state=0))
    assert problem.mdp.states == ("miles 0 to 10", "miles 10 to 20", "miles 20 to 30")
    assert problem.demos.state.tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert problem.demos.next_state.tolist() == [1, 2, 0, -1, 2, -1, 1]
    assert problem.features.reward(np.array([1, 7])).tolist() == [[-5, -7], [-15, -7], [-25, -7]]
    cb.save(problem, tmp_path)
    assert fingerprint(cb.load(tmp_path)) == fingerprint(problem) == fingerprint(build())


def months(day="01"):
    return pd.to_datetime(
        [f"{1975 + (10 + t) // 12}-{(10 + t) % 12 + 1}-{day}" for t in PANEL.when]
    )


@pytest.mark.parametrize(
    "times",
    [
        months(),
        months() + pd.offsets.MonthEnd(0),
        months() + pd.to_timedelta([3, 1, 9, 5, 0, 2, 20, 27], "D"),
        months().strftime("%Y-%m"),
        months().strftime("%Y%m").astype(int),
        months().to_period("M"),
        months().date,
        months().tz_localize("Europe/Berlin"),
        pd.period_range("1975Q3", periods=6, freq="Q")[PANEL.when],
        pd.date_range("1975-01-01", periods=6, freq="YS")[PANEL.when],
        pd.date_range("2021-01-01", periods=6, freq="28D")[PANEL.when],
        pd.date_range("2021-01-01", periods=6, freq="30D")[PANEL.when],
        pd.date_range("2021-03-26", periods=6, freq="D", tz="Europe/Berlin")[PANEL.when],
        pd.date_range("2021-03-26 22:00", periods=6, freq="h")[PANEL.when],
        1990 + 2 * PANEL.when,
    ],
)
def test_every_way_to_write_the_periods_gives_the_same_steps(times):
    step = build(PANEL.assign(when=times)).demos.step
    assert (step - step[0]).tolist() == [0, 1, 2, 3, 1, 2, 4]


def test_a_column_that_never_changes_is_kept_by_pairs_that_were_never_seen():
    frame = pd.concat([PANEL.assign(depot="north"), PANEL[:2].assign(van="c", depot="south")])
    mdp = build(frame, state={"depot": None, "miles": [0, 10, 20, np.inf]}).mdp
    assert mdp.states[5] == "depot south, miles 20 to inf"
    assert not dense(mdp)[:3, :, 3:].any() and not dense(mdp)[3:, :, :3].any()
    assert dense(mdp)[5, 1, 3] > 0.5  # a renewal resets the miles, as it does in the north


def test_a_final_choice_always_ends_the_episode_and_nan_closes_a_choice():
    def features(cells, choice):
        return {choice: np.where((cells.miles < 10) & (choice == "sell"), np.nan, 1)}

    frame = PANEL.fillna({"did": "sell"})
    mdp = build(frame, final=["sell"], features=features).mdp
    assert dense(mdp)[:3, :, 3].tolist() == [[0, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert mdp.available[:3, 2].tolist() == [False, True, True]
    with pytest.raises(cb.InputError, match=r'"sell" is chosen in state "miles 0 to 10"'):
        build(frame.assign(miles=[*frame.miles[:-1], 0]), features=features)


def test_whole_numbers_are_discrete_unless_they_are_many_and_scattered():
    frame = pd.DataFrame({"van": "a", "when": range(90), "miles": range(90), "did": "keep"})
    assert build(frame, state={"miles": None}).mdp.states[89] == "miles 89"
    with pytest.raises(cb.InputError, match="not discrete"):
        build(frame.assign(miles=frame.miles * 4321), state={"miles": None})


def changed(column, row, value, frame=PANEL):
    return frame.assign(**{column: frame[column].astype(object).mask(frame.index == row, value)})


@pytest.mark.parametrize(
    "frame, options, message",
    [
        (PANEL, {"state": {"miles": None}}, r"row 0: .* not discrete. Give its bin edges"),
        (changed("miles", 4, 31), {}, r'row 4: "miles" is 31, outside the bins.* Widen'),
        (changed("miles", 4, None), {}, 'row 4: "miles"'),
        (changed("when", 2, 1), {}, r'row 2: van "a" has two rows .* row 1. Delete one'),
        (changed("when", 2, None), {}, 'row 2: "when" is empty'),
        (changed("when", 2, 1.5), {}, "row 2: .* not a whole number"),
        (changed("when", 1, "1975-11-15", PANEL.assign(when=months())), {}, "row 1: .* two rows"),
        (PANEL.assign(when=months().strftime("%d/%m/%Y")), {}, "row 0: .* year first"),
        (PANEL.assign(when=[0, 10, 20, 33, 0, 10, 20, 30]), {}, "row 3: .* not evenly spaced"),
        (changed("did", 1, "NA"), {}, 'row 1: .* is "NA", which means missing.*If it is a name'),
        (changed("did", 1, None), {}, 'row 1: "did" is empty'),
        (PANEL, {"final": ["renew"]}, "row 2: .* later rows follow"),
        (PANEL, {"state": {"miles": 3}}, "two or more finite numbers"),
        (PANEL, {"state": {"mile": None}}, 'no column "mile"'),
        (PANEL, {"features": None}, 'unseen="open"'),
        (PANEL, {"features": lambda cells, choice: {"x": [1, 2]}}, "each of the 3 rows"),
    ],
)
def test_bad_input_is_refused_with_its_row(frame, options, message):
    with pytest.raises(cb.InputError, match=message):
        build(frame, **options)


@needs_data
def test_the_buses_as_a_shuffled_panel_give_nearly_the_published_costs():
    log = pd.read_csv(DATA / "bus_engines" / "group_4" / "demonstrations.csv")
    log["miles"] = 5000 * (log.state + np.random.default_rng(0).random(len(log)))
    log["month"] = pd.date_range("1975-01", periods=200, freq="MS")[log.step]
    problem = cb.from_panel(
        log.sample(frac=1, random_state=0),
        id="trajectory",
        time="month",
        choice="action",
        state={"miles": range(0, 450_001, 5000)},
        discount=0.9999,
        features=lambda cells, choice: {
            "replacement": -(choice == "replace"),
            "mileage": -(choice == "keep") * cells.miles / 5e6,
        },
    )
    weights = cb.fit(problem, "causal-maxent").weights
    assert weights == pytest.approx([10.23, 2.35], abs=0.01)
    assert weights == pytest.approx([10.075, 2.293], rel=0.025)


def steps(times, **options):
    frame = pd.DataFrame({"van": "a", "when": times, "miles": 0, "did": "keep"})
    step = build(frame, **options).demos.step
    return (step - step[0]).tolist()


QUARTER_CODES = [201003, 201004, 201101, 201102]
WAVES = ["2000-09-20", "2002-01-10", "2002-10-01", "2003-12-05", "2005-01-02"]
OPENING_HOURS = [f"2021-03-0{day} {hour}:00" for day in (1, 2, 3) for hour in (10, 11, 12)]


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2021-10-30 22:00", periods=9, freq="h", tz="Europe/Oslo"),
        pd.date_range("2021-03-27 22:00", periods=9, freq="h", tz="Europe/Oslo"),
        pd.date_range("2021-03-26", periods=9, freq="8h").tz_localize("Europe/Oslo"),
        pd.date_range("2021-03-24", periods=9, tz="Europe/London").tz_convert("UTC"),
        pd.date_range("2021-01", periods=14, freq="MS", tz="Europe/London").tz_convert("UTC"),
        pd.date_range("2021-01-01", periods=30, freq="100ms"),
        pd.period_range("2020-12-10", periods=9, freq="W"),
        pd.period_range("2020-12-30", periods=9, freq="D"),
        pd.timedelta_range("0s", periods=9, freq="250ms"),
        pd.timedelta_range("-60D", periods=9, freq="30D"),
        np.arange(30) * 0.1,
        np.arange(30, dtype=np.float32) / 10,
        ["1975m11", "1975m12", "1976m1"],
        range(19995, 20005),
    ],
)
def test_evenly_spaced_times_are_consecutive_steps(times):
    assert steps(times) == list(range(len(times)))


@pytest.mark.parametrize(
    ("times", "message", "period"),
    [
        (pd.bdate_range("2021-03-04", periods=5), 'working days.*"B"', "B"),
        (QUARTER_CODES, 'quarters.*"Q"', "Q"),
        ([20103, 20104, 20111], 'quarters.*"Q"', "Q"),
        ([202052, 202053, 202101, 202102], 'weeks.*"W"', "W"),
        (WAVES, "same year.*Y-AUG", "Y-AUG"),
        (["2021-01-01", "2021-01-30", "2021-03-02", "2021-04-01"], "same month", "30D"),
        (pd.date_range("2021-01-01", periods=9, freq="SMS"), "not evenly spaced", "SMS"),
        (["2021-01-20", "2021-05-02", "2021-09-30", "2021-10-09", "2022-02-01"], "evenly", "Q"),
        (pd.Timestamp(2021, 1, 1) + pd.to_timedelta([0, 99, 201, 298], "ms"), "evenly", "100ms"),
        (np.round(2010 + np.arange(15) / 12, 4), "not evenly spaced", 1 / 12),
        ([12000, 22000, 32000], "year last", 10_000),
    ],
)
def test_a_spacing_with_two_readings_is_refused_until_the_period_is_given(times, message, period):
    with pytest.raises(cb.InputError, match=message):
        steps(times)
    assert steps(times, period=period) == list(range(len(times)))


def test_a_stretch_that_is_always_skipped_is_a_gap_only_on_request():
    with pytest.raises(cb.InputError, match="skipped again and again"):
        steps(OPENING_HOURS)
    assert steps(OPENING_HOURS, period="h") == [0, 1, 2, 24, 25, 26, 48, 49, 50]
    assert steps(QUARTER_CODES, period="M") == [0, 1, 10, 11]
    assert steps([0, 2, 6], period=2) == [0, 1, 3]
    holiday = pd.offsets.CustomBusinessDay(holidays=["2021-04-05"])
    assert steps(["2021-04-01", "2021-04-02", "2021-04-06"], period=holiday) == [0, 1, 2]


@pytest.mark.parametrize(
    ("times", "period", "message"),
    [
        *(
            (pd.date_range("2019-01", periods=30, freq="MS").strftime(form), None, "year first")
            for form in ("%d%m%Y", "%m%d%Y", "%m%Y", "%d.%m.%Y")
        ),
        (["2021-03-05", "2021-03-06"], "B", 'row 1: .* no day of the period "B"'),
        (["2021-03-05", "2021-03-06"], "M", 'row 1: .* same period "M"'),
        (["2021-03-05", "2021-03-06"], 1, "holds dates"),
        (["2021-03-05", "2021-03-06"], "fortnight", "pandas frequency"),
        (["2021-03-05 10:00+01:00", "2021-03-05 11:00"], None, "row 1: .* no time zone"),
        ([0, 1], "M", "numbers that are no dates"),
        ([0, 1], 0, "positive"),
        ([0, 2, 5], 2, "row 2: .* not evenly spaced"),
    ],
)
def test_times_that_do_not_fit_are_refused(times, period, message):
    with pytest.raises(cb.InputError, match=message):
        steps(times, period=period)


@pytest.mark.parametrize("kind", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("edges", "low"),
    [
        (np.linspace(0, 2, 21), 0),
        (np.linspace(-1, 1, 21, dtype=np.float32), -10),
        (np.arange(-1, 1.05, 0.1), -10),
        (np.arange(1000, 1002.05, 0.1), 10_000),
    ],
)
def test_a_value_on_a_decimal_edge_is_in_the_bin_above(edges, low, kind):
    tenths = np.arange(low, low + 21)
    frame = pd.DataFrame({"van": "a", "when": range(21), "did": "keep"})
    problem = build(frame.assign(miles=(tenths / 10).astype(kind)), state={"miles": edges})
    assert problem.demos.state.tolist() == [*range(20), 19]
    assert problem.mdp.states == tuple(f"miles {t / 10:g} to {(t + 1) / 10:g}" for t in tenths[:-1])
    below = build(frame[:20].assign(miles=tenths[1:] / 10 - 1e-8), state={"miles": edges})
    assert below.demos.state.tolist() == list(range(20))


@pytest.mark.parametrize(
    "features", [lambda cells, _: {"x": cells["income"]}, lambda cells, _: {"x": cells.income}]
)
def test_features_that_read_another_column_are_told_which_there_are(features):
    with pytest.raises(cb.InputError, match=r'income.*only the columns of the state: "miles"'):
        build(features=features)


@pytest.fixture
def machine_zone(monkeypatch):
    def move(zone):
        monkeypatch.setenv("TZ", zone)
        getattr(time, "tzset", lambda: None)()  # Windows has none

    yield move
    monkeypatch.undo()
    getattr(time, "tzset", lambda: None)()


@settings(
    max_examples=8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    seed=st.integers(0, 999),
    frequency=st.sampled_from(["100ms", "h", "D", "W", "MS", "QS"]),
    zone=st.sampled_from([None, "Europe/London", "America/New_York", "Asia/Kolkata"]),
    start=st.sampled_from(["2021-03-13 23:00", "2021-03-27", "2021-10-30 22:00"]),
    kind=st.sampled_from([np.float32, np.float64]),
)
def test_one_panel_is_one_problem_in_every_container_and_time_zone(
    seed, frequency, zone, start, kind, tmp_path, machine_zone
):
    rng = np.random.default_rng(seed)
    step = np.array([*range(8), *np.delete(np.arange(8), rng.integers(8))])
    tenths = rng.integers(10, size=15)
    frame = pd.DataFrame(
        {
            "van": np.repeat(["007", "NA"], [8, 7]),
            "when": pd.date_range(start, periods=8, freq=frequency, tz=zone)[step],
            "miles": (tenths / 10).astype(kind),
            "did": [*rng.choice(["keep", "renew"], 14), None],
        }
    )
    options = {"state": {"miles": np.linspace(0, 1, 11)}}
    expected = build(frame.assign(when=step, miles=tenths / 10 + 0.05), **options)
    frame = frame.sample(frac=1, random_state=seed)
    polars = pl.from_pandas(frame)
    frame.to_csv(tmp_path / "pandas.csv")
    frame.to_parquet(tmp_path / "pandas.parquet")
    polars.write_csv(tmp_path / "polars.csv")
    polars.write_parquet(tmp_path / "polars.parquet")
    for place in ("UTC", "America/Los_Angeles", "Pacific/Auckland"):
        machine_zone(place)
        for source in (frame, polars, *tmp_path.iterdir()):
            problem = build(source, **options)
            assert fingerprint(problem) == fingerprint(expected)
            assert problem.demos.step.tolist() == step[:-1].tolist()


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(("birth", "period"), [(2, 2), (3, 2), (8, 10), (2000, 0.25)])
def test_first_step_is_in_the_panels_own_units(birth, period, given, tmp_path):
    ages = birth + period * (PANEL.when + 2)
    problem = build(PANEL.assign(when=ages), period=period if given else None)
    cb.save(problem, tmp_path)
    for each in (problem, cb.load(tmp_path)):
        life = each.with_horizon(8, first_step=birth)
        assert (life.demos.state // 3).tolist() == [2, 3, 4, 5, 3, 4, 6]
