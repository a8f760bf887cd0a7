import numpy as np
import pandas as pd
import pytest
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
    assert cb.fit(problem, "causal-maxent").weights == pytest.approx([10.23, 2.36], abs=0.01)
