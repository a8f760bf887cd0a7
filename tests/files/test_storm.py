import pickle
import sys
from fractions import Fraction

import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.files.storm import read_storm
from cvxbirl.numerics.fractions import fraction

stormpy = pytest.importorskip("stormpy")

RETRY = """mdp
const double p;
module link
  s : [0..2];
  slow : bool;
  [send] s=0 -> p : (s'=1) + 1-p : (s'=0) & (slow'=true);
  [send] s=0 -> 1/2 : (s'=1) + 1/2 : (s'=2);
  [] s=0 -> true;
endmodule
label "sent" = s=1;
rewards "time" s=0 : 1/10; [send] true : 1/5; endrewards
"""
TIME = 'Rmin=? [F "sent"]'


@pytest.fixture
def write(tmp_path):
    def written(text=RETRY, name="model.prism"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return written


def value(problem):
    return problem.mdp.start @ cb.plan(problem.mdp, problem.reward).values


def exact_row(mdp, state, action):
    row = mdp.given[[state * mdp.n_actions + mdp.actions.index(action)]]
    weights = [fraction(number) for number in row.data]
    return sorted(weight / sum(weights) for weight in weights)


def random_program(rng):
    """Few successors and many zero rewards, so that traps and free loops are common."""
    size = rng.integers(2, 7)
    commands, rewards = [], []
    for state in range(size):
        for action in rng.choice(["a", "b", ""], rng.integers(state == 0, 4)):
            counts = rng.integers(1, 4, rng.integers(1, 3))
            moves = [f"{n}/{counts.sum()} : (s'={rng.integers(size)})" for n in counts]
            commands.append(f"[{action}] s={state} -> {' + '.join(moves)};")
            rewards.append(f"[{action}] s={state} : {rng.choice([0, 0, 1, 2])}/3;")
    rewards.append(f"s={rng.integers(size)} : 1/7;")
    return (
        f"mdp module m s : [0..{size}]; {' '.join(commands)} endmodule "
        f'label "goal" = s={rng.integers(size)}; label "bad" = s={rng.integers(size)}; '
        f"rewards {' '.join(rewards)} endrewards"
    )


@pytest.mark.parametrize("seed", range(12))
def test_values_are_storms_own_in_every_state_of_a_random_model(seed, write):
    path = write(random_program(np.random.default_rng(seed)))
    model = stormpy.build_model[stormpy.Rational](stormpy.parse_prism_program(path))
    for kind in ("Pmax", "Pmin", "Rmax", "Rmin"):
        paths = ['F "goal"', '!"bad" U "goal"'] if kind[0] == "P" else ['F "goal"']
        for asked in (f"{kind}=? [{each}]" for each in paths):
            result = stormpy.model_checking(model, stormpy.parse_property(asked))
            answers = [result.get_value(state) for state in range(model.nr_states)]
            finite = np.array([not stormpy.numbers.is_infinity(each) for each in answers])
            if not finite[0]:
                with pytest.raises(cb.UnboundedError, match="infinite"):
                    cb.from_storm(path, asked)
                continue
            problem, negated = read_storm(model, asked)
            assert negated == kind.endswith("min")
            expected = [(-1) ** negated * float(answers[s]) for s in np.flatnonzero(finite)]
            values = cb.plan(problem.mdp, problem.reward).values
            assert values[np.flatnonzero(finite)] == pytest.approx(expected)
            assert value(cb.from_storm(path, asked)) == pytest.approx(expected[0])


def test_labels_are_kept_and_a_choice_that_may_be_trapped_is_left_out(write, tmp_path):
    problem = cb.from_storm(write(), TIME, {"p": Fraction(1, 3)})
    mdp = problem.mdp
    assert set(mdp.states[0].split(" & ")) == {"s=0", "slow=false"}
    assert mdp.actions == ("choice", "send", "send #2")
    assert mdp.available[0].tolist() == [True, True, False]
    assert problem.reward[0].tolist() == [-0.1, -0.3, 0]  # not 0.1 + 0.2
    cb.save(pickle.loads(pickle.dumps(problem)), tmp_path / "saved")
    assert value(cb.load(tmp_path / "saved")) == pytest.approx(-0.9)


@pytest.mark.parametrize("chance", ["1/3", "1/3000001", "123456789/2147483647", "0.000000001"])
def test_a_probability_stays_exact(chance, write):
    problem = cb.from_storm(write(), 'Pmax=? [F "sent"]', f"p={chance}")
    assert exact_row(problem.mdp, 0, "send") == [Fraction(chance), 1 - Fraction(chance)]
    assert not problem.notes


def test_a_float_constant_stands_for_its_fraction(write):
    problem = cb.from_storm(write(), 'Pmax=? [F "sent"]', {"p": 1 / 3})
    assert exact_row(problem.mdp, 0, "send") == [Fraction(1, 3), Fraction(2, 3)]


def test_every_format_gives_the_same_answer(write, tmp_path):
    program = stormpy.parse_prism_program(write())
    asked = stormpy.parse_properties(f'"wait": {TIME}', program)
    jani, named = program.to_jani(asked)
    stormpy.io.export_jani_to_file(tmp_path / "model.jani", jani, named)
    defined, _ = stormpy.instantiate_constants(program, "p=1/3")
    options = stormpy.BuilderOptions(build_full=True)
    exact = stormpy.build_model[stormpy.Rational](defined, options=options)
    stormpy.io.export_to_drn(exact, tmp_path / "model.drn")
    for arguments in [
        (program, asked[0], "p=1/3"),
        (program, "Rmin=? [F s=1]", "p=1/3"),
        (tmp_path / "model.jani", "wait", "p=1/3"),
        (tmp_path / "model.jani", 'R{"time"}min=? [F s=1]', "p=1/3"),
        (str(tmp_path / "model.drn"), TIME),
        (exact, TIME),
        (stormpy.build_model(defined, options=options), TIME),
    ]:
        problem = cb.from_storm(*arguments)
        assert value(problem) == pytest.approx(-0.9)
        assert problem.reward[0, problem.mdp.actions.index("send")] == -0.3


DRN = """@type: MDP
@parameters

@reward_models

@nr_states
2
@nr_choices
2
@model
state 0 init
\taction go
\t\t0 : 0.3333333
\t\t1 : {}
state 1 goal
\taction stay
\t\t1 : 1
"""


def test_a_drn_file_need_not_count_its_choices(write):
    text = DRN.format(0.6666667).replace("@nr_choices\n2\n", "")
    assert value(cb.from_storm(write(text, "model.drn"), 'Pmin=? [F "goal"]')) == pytest.approx(-1)


def test_probabilities_that_miss_one_are_noted_or_refused(write):
    asked = 'Pmax=? [F "goal"]'
    problem = cb.from_storm(write(DRN.format(0.6666666), "model.drn"), asked)
    assert problem.mdp.states[:2] == ("0 init", "1 goal")
    assert "divided by their sum" in problem.notes[0]
    with pytest.raises(cb.InputError, match=r'state "0 init", action "go" sum to 0\.83'):
        cb.from_storm(write(DRN.format(0.5), "model.drn"), asked)


@pytest.mark.parametrize(
    ("text", "asked", "constants", "message"),
    [
        (RETRY.replace("mdp", "dtmc"), TIME, "p=0.5", "DTMC"),
        (RETRY.replace("mdp", "pta"), TIME, "p=0.5", "PTA"),
        (RETRY.replace("mdp", "smg"), TIME, "p=0.5", "SMG"),
        (RETRY.replace("mdp", "ctmc"), TIME, "p=0.5", "CTMC"),
        (RETRY.replace("[0..2]", "[0..1]"), TIME, "p=0.5", "out-of-bounds"),
        (RETRY + "init s=0 endinit", TIME, "p=0.5", "2 initial states"),
        (RETRY.replace("1/10", "1/30000001"), TIME, "p=0.5", "reward of state.*exactly"),
        (RETRY, TIME, f"p=1/{3**38}", "common denominator"),
        (RETRY, TIME, None, 'constant "p"'),
        (RETRY, TIME, "q=1", "q"),
        (RETRY, 'R{"tim"}min=? [F "sent"]', "p=0.5", "tim"),
        (RETRY, 'Rmax=? [F "sent"]', "p=0.5", "infinite"),
        (RETRY, 'Pmax=? [F<=3 "sent"]', "p=0.5", "a bound on steps"),
        (RETRY, 'Pmax=? [G "sent"]', "p=0.5", "operator G"),
        (RETRY, 'P>=1 [F "sent"]', "p=0.5", "threshold"),
        (RETRY, 'P=? [F "sent"]', "p=0.5", "neither max nor min"),
        (RETRY, 'LRAmax=? ["sent"]', "p=0.5", "long-run"),
        (RETRY, "Rmax=? [C<=3]", "p=0.5", "cumulative"),
        (RETRY, 'Pmax=? [F G "sent"]', "p=0.5", "nested"),
        (RETRY, 'Pmax=? [F "sent" & (F s=2)]', "p=0.5", "nested"),
        (RETRY, 'Pmax=? [F s=0 & P>0.5 [F "sent"]]', "p=0.5", "nested"),
        (RETRY, 'filter(max, Pmax=? [F "sent"], s=2)', "p=0.5", "filter"),
        (RETRY, 'Pmax=? [F "lost"]', "p=0.5", "lost"),
        (RETRY, "Pmax", "p=0.5", "cannot read the property"),
        ("mdp module", TIME, None, "Parsing error"),
    ],
    ids=lambda each: str(each)[:24],
)
def test_what_is_not_supported_is_refused_by_name(text, asked, constants, message, write, capfd):
    with pytest.raises(cb.InputError, match=message):
        cb.from_storm(write(text), asked, constants)
    assert capfd.readouterr().out == ""


def test_without_stormpy_the_extra_is_named(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "stormpy", None)
    with pytest.raises(cb.InputError, match=r'pip install "\.\[storm\]"'):
        cb.from_storm(write(), TIME)
