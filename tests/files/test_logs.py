import io

import gymnasium
import numpy as np
import pandas as pd
import pytest
from oracles import dense

import cvxbirl as cb


def frame(text):
    """Rows are parted by "/", and all cells are text, as in a file."""
    return pd.read_csv(io.StringIO(text.replace("/", "\n")), dtype=str, keep_default_na=False)


def estimated(log, **options):
    log = frame(log) if isinstance(log, str) else log
    return cb.from_tables(demonstrations=log, discount=0.9, estimate=True, **options)


def decisions(problem):
    """Each decision as "trajectory state action next_state", with "?" for an unseen outcome."""
    demos, states = problem.demos, [*problem.mdp.states, "?"]
    rows = zip(demos.trajectory, demos.state, demos.action, demos.next_state)
    return [f"{n} {states[s]} {problem.mdp.actions[a]} {states[to]}" for n, s, a, to in rows]


MODEL = frame("state,action,next_state,probability/a,go,b,1/b,go,a,0.5/b,go,out,0.5")
EPISODES = ["0 a go b", "0 b go out", "1 a go b", "1 b go a", "2 b go out"]
FORMS = {
    "named": "trajectory,step,state,action,next_state,terminated,truncated/"
    "2,0,b,go,out,1,0/0,1,b,go,out,1,0/0,0,a,go,b,0,0/1,0,a,go,b,0,0/1,1,b,go,a,0,1",
    "row order": "state,action,next_state,terminated,truncated/"
    "a,go,b,False,False/b,go,out,True,False/a,go,b,False,False/b,go,a,False,True/"
    "b,go,out,True,True",
    "done, also at a marked time limit": "state,action,next_state,done,truncated/"
    "a,go,b,0,0/b,go,out,1,0/a,go,b,0,0/b,go,a,1,1/b,go,out,1.0,0",
    "an unmarked restart": "State,Action,Next State,Done/"
    "a,go,b,/b,go,out,yes/a,go,b,/b,go,a,/b,go,out,yes",
    "interleaved episodes": "episode,state,action,next_state,done/"
    "0,a,go,b,0/1,a,go,b,0/1,b,go,a,0/0,b,go,out,1/2,b,go,out,1",
    "steps alone": "step,state,action,done/"
    "0,a,go,0/1,b,go,1/2,out,,/0,a,go,0/1,b,go,0/2,a,,/0,b,go,1/1,out,,",
    "flags on the last state, from R": "state,action,done/"
    "a,go,FALSE/b,go,FALSE/out,NA,TRUE/a,go,FALSE/b,go,FALSE/a,NA,NA/b,go,FALSE/out,.,TRUE",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_gives_the_same_episodes(form):
    problem = estimated(FORMS[form])
    assert decisions(problem) == EPISODES
    assert problem.mdp.ends.tolist() == [False, False, True]
    assert problem.estimation.counts.toarray().tolist() == [[0, 2, 0], [1, 0, 2], [0, 0, 0]]
    given = cb.from_tables(MODEL, discount=0.9, terminal="out", demonstrations=frame(FORMS[form]))
    assert decisions(given) == EPISODES


def test_a_frozen_lake_log_gives_the_environments_model():
    env, rng, rows = (
        gymnasium.make("FrozenLake-v1", max_episode_steps=12),
        np.random.default_rng(0),
        [],
    )
    state, _ = env.reset(seed=0)
    for action in rng.integers(4, size=30_000).tolist():
        arrival, _, terminated, truncated, _ = env.step(action)
        rows.append((state, action, arrival, terminated, truncated))
        state = env.reset()[0] if terminated or truncated else arrival
    log = pd.DataFrame(rows, columns=["state", "action", "next_state", "terminated", "truncated"])
    problem, truth = estimated(log), np.zeros((16, 4, 16))
    assert problem.mdp.terminal.tolist() == [5, 7, 11, 12, 15]
    for state, action in np.argwhere(problem.mdp.available):
        for chance, arrival, *_ in env.unwrapped.P[state][action]:
            truth[state, action, arrival] += chance
    standard_error = 0.5 / np.sqrt(problem.counts.clip(1))[..., None]
    assert (np.abs(dense(problem.mdp) - truth) < 4 * standard_error).all()
    old_gym = log.iloc[:, :3].assign(done=log.terminated | log.truncated)
    with pytest.raises(cb.InputError, match=r'disagree.*"terminated" and "truncated"'):
        estimated(old_gym)


def test_an_ending_with_no_state_leads_to_a_new_terminal_state():
    problem = estimated("state,action,terminals/a,go,0/end,go,1/a,go,0/end,go,1")
    assert decisions(problem)[:2] == ["0 a go end", "0 end go end of episode"]
    assert problem.mdp.terminal.tolist() == [2]


def test_a_truncated_episode_has_not_ended():
    problem = estimated("state,action,next_state,truncated/a,go,a,0/a,go,b,1", unseen="closed")
    assert problem.mdp.available.all()


def test_na_is_an_action_only_if_it_exists():
    header = "trajectory,state,action/"
    assert estimated(header + "1,a,go/1,a,NA/2,a,go/2,a,.").mdp.actions == ("go",)
    with pytest.raises(cb.InputError, match=r'"NA", which means missing.*gap.*`actions`'):
        estimated(header + "1,a,NA/1,a,go/1,a,NA")
    assert estimated(header + "1,a,NA/1,a,go/1,a,NA", actions=["NA"]).counts.tolist() == [[2, 1]]
    model = frame("state,action,next_state,probability/a,NA,a,1/a,go,a,1")
    log = frame(header + "1,a,go/1,a,NA")
    assert cb.from_tables(model, discount=0.9, demonstrations=log).counts.tolist() == [[1, 1]]


def test_a_features_table_gives_the_states_and_the_available_pairs():
    log = "state,action/1,keep/2,keep/3,renew/1,keep/2,"
    pairs = frame("state,action,x/1,keep,0/1,renew,/2,keep,1/2,renew,2/3,renew,2/4,renew,2")
    expected = [[1, 0], [1, 1], [0, 1], [0, 1]]
    assert estimated(log, features=pairs).mdp.available.tolist() == expected
    assert estimated(log, features=pairs, unseen="closed").mdp.available.sum() == 3
    states = frame("state,x/1,0/2,1/3,2/4,3")
    assert estimated(log, features=states, unseen="open").mdp.available.sum() == 8
    with pytest.raises(cb.InputError, match=r'unseen="open" \(--unseen.*unseen="closed"'):
        estimated(log, features=states)
    with pytest.raises(cb.InputError, match='no row for state "2", action "keep"'):
        estimated(log, features=pairs.drop(2))


def test_features_on_moves_bound_the_estimated_outcomes():
    moves = frame("state,action,next_state,x/a,go,b,1/b,go,a,2/c,go,c,3")
    problem = estimated("state,action/a,go/b,go/a,", features=moves)
    np.testing.assert_array_equal(dense(problem.mdp)[:, 0], np.eye(3)[[1, 0, 2]])


def test_a_count_gives_the_log_odds_of_the_totals():
    problem = cb.from_tables(
        frame("state,action,next_state,probability/s,a,e,1/s,b,e,1"),
        discount=1,
        terminal="e",
        features=frame("state,action,x/s,a,1/s,b,0"),
        demonstrations=frame(
            "trajectory,state,action,count/1,s,a,90/1,e,,/2,s,b,10/3,s,b,20/4,s,a,0"
        ),
    )
    fit = cb.fit(problem, cb.likelihoods.CausalMaxEnt() * cb.priors.Flat())
    assert problem.demos.weights.tolist() == [90, 10, 20]
    np.testing.assert_allclose(fit.weights, np.log(90 / 30), rtol=1e-5)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("trajectory,state,action,Weight/1,a,go,2", '"weight".*rename it "count"'),
        ("trajectory,state,action,count/1,a,go,2/1,b,go,3", 'row 1.*"1" has two different counts'),
        ("trajectory,state,action,count/1,a,go,2/2,b,go,", 'row 1.*"count" is empty'),
        ("trajectory,state,action,count/1,a,go,-2", "row 0.*negative"),
        ("bus,month,state,action/1,0,a,go", 'no column "trajectory".*"bus", "month"'),
        ("trajectory,state,action,next_state/1,a,go,b/1,a,go,b", 'row 0.*"b", but the next.*"a"'),
        ("trajectory,state,action,done/1,b,go,1/1,a,go,0", "row 1.*follows the episode's end"),
        ("state,action,next_state,done/a,go,b,1", '"b", which is not terminal.*"truncated"'),
        ("trajectory,step,state,action/van 1,0,a,go/Van\xa01,1,b,go", r"trajectory.*is also spelt"),
        ("state,action,done/a,go,maybe", 'row 0: "done" is "maybe"'),
        ("state,action,next_state/a,go,a", "1 of 1 steps are impossible"),
    ],
)
def test_a_log_that_could_be_misread_is_refused(log, message):
    with pytest.raises(cb.InputError, match=message):
        cb.from_tables(MODEL, discount=0.9, terminal="out", demonstrations=frame(log))


def test_a_footer_is_no_state():
    with pytest.raises(cb.InputError, match=r'row 1.*no state "Total"'):
        estimated("state,action,next_state/a,go,a/Total,,", unseen="open")


def test_two_spellings_in_a_log_are_not_two_labels():
    assert estimated("state,action,next_state/1,go,2.0/2,go,1.0").mdp.states == ("1", "2")
    with pytest.raises(cb.InputError, match="is also spelt"):
        estimated("state,action/a,go/a,Go/a,go", unseen="open")


def test_a_trip_through_anothers_goal_is_told_to_add_an_exit():
    roads = "state,action,next_state,probability/a,on,b,1/b,on,c,1"
    trips = "trajectory,state,action,goal/1,a,on,{0}/2,a,on,c/2,b,on,c"
    with pytest.raises(cb.InputError, match=r'"exit".*new terminal state "b exit"'):
        log = frame(trips.format("b"))
        cb.from_tables(frame(roads), discount=1, terminal=["b", "c"], demonstrations=log)
    log, mended = frame(trips.format("b exit")), frame(roads + "/b,exit,b exit,1")
    problem = cb.from_tables(mended, discount=1, terminal=["b exit", "c"], demonstrations=log)
    assert problem.n_goals == 2
