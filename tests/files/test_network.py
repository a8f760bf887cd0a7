import numpy as np
import pandas as pd
import pytest

import cvxbirl as cb
from cvxbirl.model.fingerprint import fingerprint

LINKS = pd.DataFrame(
    [
        ("in", "s", "a", 1.0, "Drive"),
        ("ab", "a", "b", 1.0, "High Street"),
        ("ac", "a", "c", 3.0, "Bypass"),
        ("bc", "b", "c", 1.0, "Low Street"),
    ],
    columns=["link", "from", "to", "length", "name"],
)
TURNS = pd.DataFrame({"from_link": ["ab"], "to_link": ["bc"], "left": [1]})
LIKELIHOOD = cb.likelihoods.CausalMaxEnt() * cb.priors.Flat()


def trips(*routes):
    rows = [(n, 10 * k, link) for n, way in enumerate(routes) for k, link in enumerate(way.split())]
    return pd.DataFrame(rows, columns=["trip", "step", "link"])


TRIPS = trips("in ab bc", "in ab bc", "in ab bc", "in ac", "in ab", "bc")


def test_two_routes_give_the_logit_of_their_shares_while_another_trip_ends_between():
    problem = cb.from_network(LINKS, TRIPS.sample(frac=1, random_state=0))
    mdp, fit = problem.mdp, cb.fit(problem, LIKELIHOOD)
    assert fit.weights == pytest.approx([-np.log(3)], abs=1e-5)  # 3 to 1, for one unit of length
    assert [mdp.states[goal][-1] for goal in problem.demos.goals] == list("ccccbc")
    assert mdp.discount == 1 and (mdp.transitions.data == 1).all()
    assert '"name"' in problem.notes[0]
    closed = mdp.without([mdp.states.index("bc")])
    policy = fit.predict(closed, goal=mdp.states.index("junction c"))
    assert policy[mdp.states.index("in"), mdp.actions.index("exit 2")] == pytest.approx(1)


def test_a_count_stands_for_copies_of_a_trip():
    counted = trips("in ab bc", "in ac").assign(count=[3, 3, 3, 1, 1])
    fit = cb.fit(cb.from_network(LINKS, counted), LIKELIHOOD)
    assert fit.weights == pytest.approx([-np.log(3)], abs=1e-5)


def test_a_turn_has_its_own_attributes_and_those_of_the_link_entered(tmp_path):
    problem = cb.from_network(LINKS, TRIPS, TURNS)
    assert problem.feature_names == ("length", "left")
    assert problem.features.totals(problem.demos.select([0]).counts(problem.mdp)).tolist() == [2, 1]
    cb.save(problem, tmp_path)
    loaded = cb.load(tmp_path)
    assert fingerprint(loaded) == fingerprint(problem)
    assert (loaded.mdp.states, loaded.notes) == (problem.mdp.states, problem.notes)


def test_unlisted_turns_can_be_closed():
    problem = cb.from_network(LINKS, trips("ab bc"), TURNS, unlisted_turns="closed")
    assert problem.mdp.available[:, :-1].sum() == 1
    with pytest.raises(cb.InputError, match=r'row 1: trip "0" turns from link "in" .* not listed'):
        cb.from_network(LINKS, TRIPS, TURNS, unlisted_turns="closed")


@pytest.mark.parametrize(
    "tables, message",
    [
        ((LINKS, trips("bc", "in bc")), 'row 2: the links of trip "1" do not join.* Add the links'),
        ((LINKS, trips("in in ab")), 'row 1: trip "0" has the link "in" twice.* keep one row'),
        ((LINKS, trips("ac bc")), "row 1: .*two-way street.* each direction its own row"),
        ((LINKS.assign(osmid=[1, [2, 3], 4, 5]), TRIPS), 'row 1: .*"osmid".* drop it'),
        ((LINKS.assign(ref=["1", "2", "A40", "4"]), TRIPS), 'row 2: .*"ref".* drop it'),
        ((LINKS, trips("in cd")), 'row 1: there is no link "cd"'),
        ((LINKS, TRIPS.assign(step=0)), 'row 1: trip "0" has two rows'),
        ((LINKS, TRIPS.assign(count=TRIPS.step)), "row 1: .* has two different counts"),
        ((LINKS.replace({"ac": "ab"}), TRIPS), "row 2: this link is also at row 1"),
        ((LINKS.assign(length=[1, 1, None, 1]), TRIPS), 'row 2: "length"'),
        ((LINKS.drop(columns="length"), TRIPS), "no column of numbers"),
        ((LINKS, TRIPS, TURNS.assign(to_link="ac")), "turns, row 0: the links do not join"),
        ((LINKS, TRIPS, TURNS.drop(columns="left")), 'unlisted_turns="closed"'),
        ((LINKS, TRIPS, TURNS.assign(length=1)), '"length" twice'),
    ],
)
def test_bad_input_is_refused_with_its_row(tables, message):
    with pytest.raises(cb.InputError, match=message):
        cb.from_network(*tables)


def test_a_trips_steps_may_be_times_even_when_the_clocks_go_back():
    night = pd.date_range("2021-10-31 00:40Z", periods=3, freq="15min").tz_convert("Europe/Oslo")
    timed = TRIPS.assign(step=night[TRIPS.step // 10]).sample(frac=1, random_state=0)
    assert fingerprint(cb.from_network(LINKS, timed)) == fingerprint(cb.from_network(LINKS, TRIPS))


def test_junctions_that_differ_in_case_are_never_merged():
    leaving = LINKS.replace({"from": {"b": "A"}})
    with pytest.raises(cb.InputError, match='row 3: the junction "A" is also spelt "a"'):
        cb.from_network(leaving, None)
    passing = leaving.replace({"to": {"b": "A"}})
    fit = cb.fit(cb.from_network(passing, TRIPS), LIKELIHOOD)
    assert fit.weights == pytest.approx([-np.log(3)], abs=1e-5)
    numbered = LINKS.assign(**{"from": ["0.0", "1.0", "1.0", "2.0"], "to": [1, 2, 3, 3]})
    assert fingerprint(cb.from_network(numbered, TRIPS)) == fingerprint(
        cb.from_network(LINKS, TRIPS)
    )


def test_a_trip_keeps_its_goal_and_its_seen_turns_across_a_gap(tmp_path):
    links = pd.concat([LINKS, pd.DataFrame([("cd", "c", "d", 1.0, "")], columns=LINKS.columns)])
    traces = trips(*["in ab cd"] * 2, "in in ab bc cd", "in ac cd", "in cd")
    with pytest.raises(cb.InputError, match='gaps="skip"'):
        cb.from_network(links, traces)
    problem = cb.from_network(links, traces, gaps="skip")
    assert {problem.mdp.states[goal] for goal in problem.demos.goals} == {"junction d"}
    assert cb.fit(problem, LIKELIHOOD).weights == pytest.approx([-np.log(3)], abs=1e-5)
    assert "4 gaps in 4 trips" in problem.notes[1] and "2 trips" in problem.notes[2]
    cb.save(problem, tmp_path)
    assert fingerprint(cb.load(tmp_path)) == fingerprint(problem)
