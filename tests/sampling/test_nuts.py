"""Detailed balance of the sampler's transition, by following every one of its random choices."""

from types import SimpleNamespace

import numpy as np
import pytest
from mici.states import ChainState

from cvxbirl.sampling import nuts
from cvxbirl.sampling.boundary import Boundary

DEPTH, POINTS = 3, 5


class Choices:
    """Stands for a generator. Each `uniform() < p` follows a script, and its chance is kept."""

    def __init__(self, script):
        self.script, self.made, self.chance = script, 0, 1.0

    def uniform(self):
        return self

    def __lt__(self, chance):
        chance = float(getattr(chance, "val", chance))
        if not 0 < chance < 1:
            return chance >= 1
        if self.made == len(self.script):
            self.script.append(True)
        taken = self.script[self.made]
        self.made += 1
        self.chance *= chance if taken else 1 - chance
        return taken


def outcomes(transition, start):
    """Each way that a transition can go: its last state, whether it diverged, and its chance."""
    script = []
    while True:
        choices = Choices(script)
        end, statistics = transition.sample(start.copy(), choices)
        yield end, statistics["diverging"], choices.chance
        while script and not script[-1]:
            script.pop()
        if not script:
            return
        script[-1] = False


@pytest.mark.parametrize(
    ("spreads", "position", "momentum", "corner", "cornered"),
    [
        ([0.05, 3], [0.05, -10], [0.02, 2.5], nuts.CORNER, True),
        ([0.05, 3], [0.05, -10], [0.02, 2.5], 2, True),
        ([1, 3], [0.5, -3], [1, 1], nuts.CORNER, False),
    ],
    ids=["a steep ridge", "short corners", "off the boundary"],
)
def test_as_much_probability_flows_each_way_between_any_two_points(
    spreads, position, momentum, corner, cornered, monkeypatch
):
    def gaussian(weights):
        return -np.sum((weights / spreads) ** 2) / 2, -weights / np.square(spreads)

    monkeypatch.setattr(nuts, "Evaluator", lambda target: gaussian)
    monkeypatch.setattr(nuts, "CORNER", corner)
    target = SimpleNamespace(boundary=Boundary(np.eye(1, 2), np.ones(1)), spread=np.ones(2))
    system = nuts._System(target, np.zeros(2), np.eye(2))
    integrator = nuts._Leapfrog(system, 0.5)
    transition = nuts._Transition(system, integrator)
    transition.max_tree_depth = DEPTH
    orbit = [ChainState(pos=np.array(position, float), mom=np.array(momentum), dir=1, place=0)]
    while len(orbit) < POINTS:
        orbit.append(integrator.step(orbit[-1]))

    flows, diverged = np.zeros((POINTS, POINTS)), False
    for start in orbit:
        for end, diverging, chance in outcomes(transition, start):
            diverged |= diverging
            if 0 <= end.place < POINTS:
                assert np.abs(end.pos - orbit[end.place].pos).max() < 1e-8
                flows[start.place, end.place] += np.exp(-system.h(start)) * chance
    assert diverged == cornered
    assert np.triu(flows, 1).sum() > flows.sum() / 10
    np.testing.assert_allclose(flows, flows.T, rtol=1e-8)
