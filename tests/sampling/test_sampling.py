"""Draws against quadrature, and what the sampler refuses."""

from dataclasses import dataclass
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pytest
from posteriors import (
    assert_agrees,
    calibration,
    log_policies,
    midpoints,
    rewards_of,
    small_problem,
)
from scipy.special import log_expit
from scipy.stats import kstest

import cvxbirl as cb
from cvxbirl.priors import Box, Constrained, Fixed, Flat, Gaussian, Laplace, Simplex
from cvxbirl.sampling import chains, sampling

LINE = np.linspace(0, 1, 400)[:, None]
SQUARE, WIDE = midpoints([-1, -1], [1, 1], 80), midpoints([-6, -6], [6, 6], 80)


def sample(problem, method, prior=None, draws=300, **options):
    options = {"chains": 1, "workers": 1} | options
    return cb.sample_posterior(problem, method, draws, prior=prior, **options)


def log_likelihood(problem, points, soft=False):
    logs = log_policies(problem.mdp, rewards_of(problem, points), soft)
    return np.tensordot(logs, problem.counts)


def coin(heads, tails, features=((1,), (0,))):
    """One state and two actions: a logit."""
    tosses = [[(0, 0)]] * heads + [[(0, 1)]] * tails
    return cb.Problem(cb.MDP(np.ones((1, 2, 1)), 0.5), tosses, np.array([features], float))


CASES = {  # a prior, points that cover its support evenly, and its log density there
    "gaussian": (Gaussian(1, mean=0.5), WIDE, lambda w: -((w - 0.5) ** 2).sum(axis=1) / 2),
    "against a bound": (Box([1.5, -1], [np.inf, 1]), midpoints([1.5, -1], [6, 1], 120), None),
    "laplace": (Laplace(0.3), WIDE / 2, lambda w: -np.abs(w).sum(axis=1) / 0.3),
    "simplex in a box": (Simplex() * Box(0, [0.6, 1]), [0, 1] + LINE * [0.6, -0.6], None),
    "signed simplex": (Simplex(signed=True), SQUARE @ [[0.5, 0.5], [0.5, -0.5]], None),
    "fixed": (Fixed({"1": 0.3}) * Box(-1, 1), [-1, 0.3] + LINE * [2, 0], None),
    "linear and curved constraints": (
        Constrained(lambda w: [w[0] <= w[1] + 0.01, cp.norm(w) <= 1]),
        SQUARE[(SQUARE[:, 0] <= SQUARE[:, 1] + 0.01) & (np.hypot(*SQUARE.T) <= 1)],
        None,
    ),
    "the domain of 1/x": (
        Box(-1, 1) * Constrained(lambda w: [cp.inv_pos(w[0]) <= 5]),
        midpoints([0.2, -1], [1, 1]),
        None,
    ),
    "the domain of a cube": (
        Box(-1, 1) * Constrained(lambda w: [w[1] ** 3 <= 0.125]),
        midpoints([-1, 0], [1, 0.5]),
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_means_and_spreads_agree_with_quadrature(case):
    (prior, points, log_prior), (problem, _) = CASES[case], small_problem(1, soft=False)
    draws = sample(problem, cb.likelihoods.Boltzmann() * prior)
    assert_agrees(draws, points, log_likelihood(problem, points) + (log_prior or np.size)(points))
    density = prior.density(problem.features)
    assert all(density.support.contains(weights) for weights in draws.weights[::10])


@pytest.mark.parametrize("method", ["causal-maxent", "maxent"])
def test_a_flat_prior_that_the_data_overcome_gives_the_closed_form(method):
    """With one state, the chance of the first action has a beta posterior."""
    points = np.linspace(-4, 8, 500)[:, None]
    draws = sample(coin(9, 3), method, Flat())
    assert_agrees(draws, points, (9 * log_expit(points) + 3 * log_expit(-points))[:, 0])


@pytest.mark.parametrize("heads", [0, 4])
def test_preferences_are_sampled_alone_or_with_demonstrations(heads):
    judgements = [([(0, 0)], [(0, 1)])] * 3 + [([(0, 1)], [(0, 0)])] * 6
    problem = coin(1, 1).replace(demos=[[(0, 0)]] * heads or None, preferences=judgements)
    draws = sample(problem, "boltzmann+" * bool(heads) + "bradley-terry", Gaussian(2), 200)
    w = np.linspace(-6, 6, 500)
    assert_agrees(draws, w[:, None], (3 + heads) * log_expit(w) + 6 * log_expit(-w) - w**2 / 8)
    heads_win = np.exp(log_expit(draws.weights)).mean()
    expected = (3 * np.log(heads_win) + 6 * np.log(1 - heads_win)) / 9
    assert draws.score(problem.preferences) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["boltzmann", "causal-maxent"])
def test_the_truth_has_a_uniform_rank_among_the_draws(method):
    ranks, held = calibration(method, range(8))
    assert kstest(ranks[:, :3].ravel(), "uniform").pvalue > 0.01
    assert held.sum() >= 6


def test_at_discount_one_no_draw_has_infinite_values():
    """Staying earns w and leaving 0. Q* = (w, 0) while w <= 0, and is infinite past that."""
    mdp = cb.MDP(np.array([[[1.0, 0], [0, 1]], [[0, 0], [0, 0]]]), 1, terminal=[1])
    problem = cb.Problem(mdp, [[(0, 0), (0, 0), (0, 1)]], np.array([[[1.0], [0]], [[0], [0]]]))
    w = np.linspace(-6, -1e-3, 2000)
    by_method = {
        "boltzmann": 2 * log_expit(w) + log_expit(-w),
        "causal-maxent": 2 * w + np.log1p(-np.exp(w)),
    }
    for method, logs in by_method.items():
        draws = sample(problem, method, Gaussian(1))
        assert draws.weights.max() <= 1e-9
        assert_agrees(draws, w[:, None], logs - w**2 / 2)


def test_auto_is_its_tuned_gaussian_and_holds_what_no_data_could():
    """A copied feature and a zero one leave directions that change no reward."""
    problem = coin(30, 10, [[1, 1, 0], [0, 0, 0]])
    assert cb.fit(problem, "causal-maxent").prior == "Flat()"
    draws = sample(problem, "causal-maxent", draws=200)
    assert draws.prior.startswith("RewardNorm")
    assert draws.weights[:, :2].sum(axis=1).mean() == pytest.approx(np.log(3), abs=0.25)
    assert np.abs(draws.weights).max() < 20


@pytest.mark.parametrize(
    ("problem", "prior"),
    [
        (coin(5, 0), Flat()),  # no maximum
        (coin(5, 0), Box(0, np.inf)),
        (coin(5, 5, [[1, 0], [0, 1]]), Flat()),  # a constant
        (coin(5, 5, [[1, 0], [0, 1]]), Box(0, np.inf)),
        (coin(5, 5, [[1, 0], [0, 0]]), Box(0, [1, np.inf])),  # a feature that is never seen
        (coin(5, 5, [[1, 1], [0, 0]]), cb.priors.RewardNorm()),
    ],
)
def test_an_improper_posterior_is_refused_with_the_remedy(problem, prior):
    with pytest.raises(cb.InputError, match=r'improper: the weights of "\d".*Gaussian\(1\)'):
        sample(problem, cb.likelihoods.Boltzmann() * prior)


def test_a_bound_on_the_right_side_makes_it_proper():
    points = np.linspace(-5, 4, 500)[:, None]
    draws = sample(coin(5, 0), cb.likelihoods.Boltzmann() * Box(-np.inf, 4))
    assert_agrees(draws, points, 5 * log_expit(points[:, 0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "max-margin"}, "not a probability"),
        ({"method": "policy-matching"}, "not a probability"),
        ({"prior": Fixed({"0": 1})}, "fixes every weight"),
        ({"prior": Constrained(lambda w: [w <= cp.Variable()])}, "variables of its own"),
        ({"draws": 0}, "draws"),
        ({"draws": 10**9}, "fewer draws"),
        ({"chains": 0}, "chains"),
    ],
)
def test_what_cannot_be_sampled_is_refused(options, message):
    with pytest.raises(cb.InputError, match=message):
        sample(coin(3, 2), **{"method": "boltzmann"} | options)


def test_a_seed_gives_the_same_draws_in_any_number_of_processes():
    problem, _ = small_problem(0, soft=True)
    one, two = (sample(problem, "causal-maxent", draws=20, chains=2, workers=n) for n in (1, 2))
    assert one.weights.shape == (40, 2)
    assert np.array_equal(one.weights, two.weights)
    assert one.gradients == two.gradients


@dataclass
class Sticky:
    """Stands in for `Chains`: each is an autoregression with its own centre."""

    correlation: float
    centres: np.ndarray
    rng = np.random.default_rng(0)
    target = SimpleNamespace(basis=np.eye(1), free=np.eye(1), spread=np.ones(1))

    def warm_up(self, acceptance, draws):
        self.at = self.rng.standard_normal(4)

    def draw(self, count, thinning=1, most_diverging=1):
        steps = []
        for noise in self.rng.standard_normal((count * thinning, 4)):
            self.at = self.correlation * self.at + np.sqrt(1 - self.correlation**2) * noise
            steps.append(self.at + self.centres)
        kept = np.array(steps).T[:, thinning - 1 :: thinning, None]
        return kept, np.zeros((4, count * thinning), bool)


def test_chains_are_run_for_longer_only_if_that_will_help():
    slow = sampling._run(Sticky(0.93, np.zeros(4)), 1000)
    assert slow.diagnostics.passes and slow.diverged.shape[1] > 1000
    assert slow.weights.shape == (4, 1000, 1)
    apart = sampling._run(Sticky(0, np.array([0, 0, 0, 9])), 1000)
    assert not apart.diagnostics.passes and apart.diverged.shape[1] == 1000


def test_a_cliff_in_the_likelihood_costs_neither_accuracy_nor_time():
    """A flawless expert rules out a half-plane, and says nothing of the rest."""
    draws = sample(coin(5, 0, [[2000, 1000], [0, 0]]), "boltzmann", Gaussian(1), 400)
    points = midpoints([-5, -5], [5, 5], 300)
    assert_agrees(draws, points, 5 * log_expit(points @ [2000, 1000]) - (points**2).sum(axis=1) / 2)
    assert draws.gradients < 10_000


def test_draws_that_cannot_be_trusted_come_attached_to_an_error(monkeypatch):
    monkeypatch.setattr(chains.Chains, "warm_up", lambda *_: None)
    monkeypatch.setattr(chains, "axes_at_mode", lambda *_: np.array([[1e4]]))  # far too wide
    with pytest.raises(cb.SamplingError, match=r"cannot be trusted.*diverged") as caught:
        sample(coin(3, 2), "boltzmann", Gaussian(1), draws=100)
    assert caught.value.draws.weights.shape == (100, 1)
    assert "cannot be trusted" in repr(caught.value.draws)
