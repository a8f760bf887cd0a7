import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import dense
from scipy.stats import chi2, chi2_contingency

import cvxbirl as cb
from cvxbirl.model import laws
from cvxbirl.model.estimate import estimated_without
from cvxbirl.model.notes import NoteKind, of_kind
from cvxbirl.model.panel_estimate import PanelEstimator
from cvxbirl.model.variation import dealt
from cvxbirl.numerics.contingency import Contingency

DEMAND = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6]])


def drawn(chances, rng):
    return (rng.random(len(chances))[:, None] > chances.cumsum(axis=1)).sum(axis=1)


def exogenous(now, did, rng):
    return {"x": drawn(DEMAND[now["x"]], rng), "active": did}


def panel(move=exogenous, firms=400, policy=None):
    """`move` gives the columns that change. Firms are the likelier to act, the higher x is."""
    rng = np.random.default_rng(0)
    now = {name: rng.integers(size, size=firms) for name, size in [("coin", 2), ("x", 3)]}
    now["active"] = rng.integers(2, size=firms)
    rows = []
    for year in range(8):
        did = 1 * (rng.random(firms) < 0.2 + 0.2 * now["x"] + 0.2 * now["active"])
        did = policy(now) if policy else did
        rows.append(pd.DataFrame({"firm": range(firms), "year": year, "did": did, **now}))
        now = now | move(now, did, rng)
    return pd.concat(rows)


def build(frame, columns=("coin", "x", "active"), **options):
    options = {"state": dict.fromkeys(columns), "discount": 0.9, "unseen": "open"} | options
    return cb.from_panel(frame, id="firm", time="year", choice="did", **options)


def said(problem):
    return of_kind(problem.notes, NoteKind.LAWS)[0]


def test_demand_is_found_exogenous_the_last_choice_certain_and_a_covariate_splits_nothing():
    problem = build(panel())
    assert '"coin" depends on "coin" (never changes); "x" depends on "x"; ' in said(problem)
    assert '"active" depends on "choice" (certain)' in said(problem)
    small = dense(build(panel(), ["x", "active"]).mdp)
    demand = small[::2, 0, ::2]
    assert demand == pytest.approx(DEMAND, abs=0.04)
    for action in (0, 1):
        assert small[:, action] == pytest.approx(np.kron(demand, np.eye(2)[[action, action]]))
        assert dense(problem.mdp)[:, action] == pytest.approx(np.kron(np.eye(2), small[:, action]))


def pushed(by):
    def move(now, did, rng):
        x = drawn(DEMAND[now["x"]], rng)
        return {"x": np.where(by(now, did, rng), 2, x), "active": did}

    return move


def shared_shock(now, did, rng):
    x = drawn(DEMAND[now["x"]], rng)
    return {"x": x, "active": 1 * (rng.random(len(x)) < 0.1 + 0.4 * x)}


@pytest.mark.parametrize(
    ("move", "words"),
    [
        (pushed(lambda now, did, rng: did * rng.random(len(did)) > 0.85), '"x", "choice";'),
        (pushed(lambda now, did, rng: now["coin"] * rng.random(len(did)) > 0.7), '"coin", "x";'),
        (shared_shock, '"active" depends on "active", "next x".'),
        (lambda now, did, rng: {"active": now["active"] ^ did ^ now["coin"]}, '"active", "choice"'),
    ],
)
def test_true_parents_are_found(move, words):
    assert words in said(build(panel(move)))


def test_a_shared_shock_keeps_the_columns_correlated():
    moves = dense(build(panel(shared_shock, 3000), ["x", "active"]).mdp)
    active = 0.1 + 0.4 * np.arange(3)
    expected = (DEMAND[:, :, None] * np.column_stack([1 - active, active])).reshape(3, 6)
    assert moves[:, 0] == pytest.approx(np.repeat(expected, 2, axis=0), abs=0.03)


def test_a_choice_that_the_state_fixes_is_not_taken_to_have_no_effect():
    def wear(now, did, rng):
        return {"x": np.where(did, 0, now["x"] + rng.integers(2, size=len(did)))}

    mdp = build(panel(wear, policy=lambda now: 1 * (now["x"] == 2)), ["x"]).mdp
    assert dense(mdp)[:, 1, 0].tolist() == [1, 1, 1] and dense(mdp)[2, 0, 0] == 0


def test_what_a_market_shares_is_no_evidence_many_times_over():
    markets = panel(firms=60)
    firms = pd.concat([markets.assign(firm=markets.firm + 60 * k) for k in range(40)])
    firms["market"] = firms.firm % 60
    assert '"x" depends on "x";' not in said(build(firms))
    assert '"x" depends on "x";' in said(build(firms, cluster="market"))


def test_laws_set_the_parents_and_are_kept_when_the_model_is_estimated_again():
    frame = panel()
    options = {"laws": {"x": ["did", "x"], "coin": []}}
    problem = build(frame, **options)
    assert '"coin" depends on nothing (as set); "x" depends on "x", "choice" (as' in said(problem)
    assert dense(problem.mdp)[0, 0, 6:].sum() == pytest.approx(frame.coin.mean())
    again = estimated_without(pickle.loads(pickle.dumps(problem.mdp)), map(str, range(100)))
    assert dense(again) == pytest.approx(dense(build(frame[frame.firm >= 100], **options).mdp))
    estimator = problem.estimation.placements[0].source.estimator
    assert PanelEstimator.from_arrays(estimator.arrays()).parents == ((), (1, 3), None)


@pytest.mark.parametrize(
    ("given_laws", "message"),
    [
        (["x"], "laws must give"),
        ({"y": ["x"]}, '"y" is no column'),
        ({"x": ["chioce"]}, 'Did you mean "choice"'),
        ({"x": ["next active"]}, "earlier in the state"),
    ],
)
def test_bad_laws_are_refused(given_laws, message):
    with pytest.raises(cb.InputError, match=message):
        build(panel(firms=5), laws=given_laws)


def test_a_product_that_is_too_wide_is_sampled_without_bias(monkeypatch):
    rng = np.random.default_rng(0)
    steps = rng.integers(-3, 4, size=(2, 300, 10)).cumsum(axis=2) + rng.integers(
        12, size=(2, 300, 1)
    )
    frame = pd.DataFrame(dict(zip("xy", steps.reshape(2, -1) % 12)))
    frame = frame.assign(firm=frame.index // 10, year=frame.index % 10, did=0)
    exact = dense(build(frame, "xy").mdp)[:, 0]
    monkeypatch.setattr(laws, "MAX_MOVES", 0)
    problem = build(frame, "xy")  # which would refuse a step that the sample had ruled out
    sampled = dense(problem.mdp)[:, 0]
    assert (sampled > 1e-9).sum() < (exact > 0).sum() / 2
    assert len(of_kind(problem.notes, NoteKind.LAWS)) == 2
    error = (sampled - exact) @ (np.arange(144) % 12)
    assert abs(error.mean()) < 0.05 and error.std() < 0.5


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 999), unseen=st.sampled_from(["open", "closed"]), ends=st.booleans())
def test_any_small_panel_gives_a_model_that_a_count_and_copies_agree_on(seed, unseen, ends):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(3, size=(12, 3)), columns=["x", "y", "did"])
    frame = frame.assign(firm=frame.index // 3, year=frame.index % 3)
    options = {"unseen": unseen, "final": [9] * ends}
    frame.loc[11, "did"] = 9
    counted = build(frame.assign(n=2), "xy", count="n", **options).mdp
    copied = build(pd.concat([frame, frame.assign(firm=frame.firm + 4)]), "xy", **options).mdp
    assert dense(counted) == pytest.approx(dense(copied))
    assert not dense(counted)[:, :, counted.closed].any()


def test_the_test_of_association_has_the_moments_of_all_shuffles():
    cause = np.array([0, 0, 0, 1, 1, 2, 2])
    outcome = np.array([0, 0, 1, 0, 1, 2, 0])

    def pearson(outcome):
        table = np.bincount(3 * cause + outcome, minlength=9).reshape(3, 3)
        return chi2_contingency(table).statistic

    shuffled = [pearson(np.array(each)) for each in set(itertools.permutations(outcome))]
    scale = np.var(shuffled) / (2 * np.mean(shuffled))
    table = Contingency(np.zeros(7, int), cause, outcome, np.ones(7), None)
    expected = chi2.sf(pearson(outcome) / scale, np.mean(shuffled) / scale)
    assert table.association() == pytest.approx(expected)
    assert table.trend() == pytest.approx(chi2.sf(6 * np.corrcoef(cause, outcome)[0, 1] ** 2, 1))


def test_a_choice_that_shifts_a_column_is_estimated_well_where_it_is_rare():
    rng = np.random.default_rng(0)
    levels = np.arange(8)
    centres = 1.4 + 0.6 * levels[:, None] + [0, 0.4]
    law = np.exp(-((levels - centres[..., None]) ** 2) / 2)
    law /= law.sum(axis=2, keepdims=True)
    x = rng.integers(8, size=6000)
    did = 1 * (rng.logistic(size=6000) < 1.7 * (x - 3.5))  # each is all but unseen at one end
    now = pd.DataFrame({"firm": range(6000), "year": 0, "x": x, "did": did})
    mdp = build(pd.concat([now, now.assign(year=1, x=drawn(law[x, did], rng))]), ["x"]).mdp
    assert dense(mdp) @ levels == pytest.approx(law @ levels, abs=0.15)


def effect_error(problem):
    """The standard error of the choice's effect on the mean of x next period, where x is 1."""
    means = problem.mdp.variation.expectations(np.arange(3.0)).reshape(3, 2, -1)
    return np.linalg.norm(means[1, 1] - means[1, 0])


def test_a_shift_too_weak_to_find_counts_in_the_error_unless_laws_rule_it_out(tmp_path):
    frame = panel(pushed(lambda now, did, rng: did * rng.random(len(did)) > 0.96))
    problem = build(frame, ["x"])
    assert '"x" depends on "x".' in said(problem)
    # Against least squares of the next x on the choice, with an intercept for each level.
    moves = frame.assign(following=frame.groupby("firm").x.shift(-1)).dropna()
    design = np.column_stack([moves.did, np.eye(3)[moves.x]])
    slopes, squares = np.linalg.lstsq(design, moves.following)[:2]
    variance = squares[0] / len(moves)
    mean_square = slopes[0] ** 2 + variance * np.linalg.inv(design.T @ design)[0, 0]
    # A tilt moves a row's mean in proportion to its variance.
    expected = np.sqrt(mean_square) * moves.following[moves.x == 1].var() / variance
    assert effect_error(problem) == pytest.approx(expected, rel=0.05)
    assert effect_error(build(frame, ["x"], laws={"x": ["x"]})) == pytest.approx(0, abs=1e-12)
    cb.save(problem, tmp_path / "saved")
    assert effect_error(cb.load(tmp_path / "saved")) == pytest.approx(effect_error(problem))


def test_an_overlooked_shift_is_the_same_forward_backward_and_in_a_compact_record():
    noise = build(panel()).estimation.placements[0].source.noise
    assert noise.tilts.nnz
    slopes = np.random.default_rng(0).normal(size=(len(noise.pair), 2))
    root = noise.pull_back(slopes).T
    assert slopes.T @ noise.push_forward(np.eye(noise.size)) == pytest.approx(root)
    assert noise.compact().replicates_of(sp.csr_array(slopes)) == pytest.approx(dealt(root))


def test_shrinking_keeps_the_pull_of_a_shifted_column_toward_its_mean():
    rng = np.random.default_rng(0)
    levels = np.arange(20)
    x = rng.integers(20, size=600)
    did = rng.integers(2, size=600)
    following = np.rint(2 + 0.8 * x + did + rng.normal(size=600)).clip(0, 19).astype(int)
    now = pd.DataFrame({"firm": range(600), "year": 0, "x": x, "did": did})
    problem = build(pd.concat([now, now.assign(year=1, x=following)]), ["x"])
    assert "shifted by its own effect" in " ".join(problem.notes)
    means = (dense(problem.mdp) @ levels)[x, did]
    assert np.polyfit(x, means, 1) == pytest.approx(np.polyfit(x, following, 1), abs=0.005)
