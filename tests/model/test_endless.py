"""`endless` is part of the model, and every copy of the model keeps it."""

import pickle

import numpy as np
import pytest

import cvxbirl as cb
from cvxbirl.model import goals
from cvxbirl.model.fingerprint import fingerprint, model_fingerprint


def fork(**options):
    """One state, which can wait or leave by either of two exits."""
    transitions = np.zeros((3, 3, 3))
    transitions[0] = np.eye(3)
    return cb.MDP(transitions, 1, terminal=[1, 2], **options)


@pytest.mark.parametrize("endless", [None, "allowed", "forbidden"])
def test_every_copy_of_a_model_keeps_endless(endless):
    mdp = fork(endless=endless)
    demos = cb.Demonstrations([[(0, 1)], [(0, 2)]], goals=[1, 2])
    copies = [
        mdp.replace(discount=0.5),
        mdp.without(pairs=[(0, 1)]),
        mdp.restricted(mdp.available),
        goals.stack(mdp, demos)[0],
        pickle.loads(pickle.dumps(mdp)),
    ]
    assert [copy.endless for copy in copies] == [endless] * len(copies)


@pytest.mark.parametrize("endless", [True, 0, "yes", "", ["allowed"], np.array([1, 2])])
def test_any_other_value_of_endless_is_refused_with_the_choices(endless):
    with pytest.raises(cb.InputError, match=r'endless must be "allowed".*"forbidden"'):
        fork(endless=endless)


def test_forbidding_endless_policies_keeps_the_fingerprints_that_releases_stored():
    unsaid, forbidden = fork(), fork(endless="forbidden")
    assert model_fingerprint(unsaid) == model_fingerprint(forbidden)
    assert fingerprint(cb.Problem(unsaid)) == fingerprint(cb.Problem(forbidden))


def observed(mdp):
    demos = cb.Demonstrations([[(0, 0), (0, 1)], [(0, 1)], [(0, 2)], [(0, 1)]])
    costs = -1.0 * mdp.available[:, :, None]
    return cb.Problem(mdp, demos, costs, reward=costs[:, :, 0])


@pytest.mark.parametrize(
    "task",
    [
        lambda problem: cb.fit(problem, "causal-maxent"),
        cb.compare,
        lambda problem: cb.sample_posterior(problem, "causal-maxent"),
        cb.worlds.demonstrate,
        lambda problem: cb.fit_mixture(problem, types=2),
        lambda problem: cb.fit(observed(fork()), "causal-maxent").forecast(problem),
        lambda problem: cb.fit(observed(fork()), "causal-maxent").predict(problem.mdp),
    ],
)
def test_what_considers_only_policies_that_end_refuses_a_model_that_allows_others(task):
    with pytest.raises(cb.InputError, match="considers only policies that end"):
        task(observed(fork(endless="allowed")))


def test_a_fit_needs_no_reading_where_planning_does():
    crash = np.zeros((3, 3, 1))
    crash[0, 1:] = -1  # waiting is free, and either exit costs
    fits = [
        cb.fit(observed(mdp).replace(features=crash), "boltzmann", prior=cb.priors.Box(0.5, 2))
        for mdp in (fork(), fork(endless="forbidden"))
    ]
    assert fits[0].weights == fits[1].weights
