import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.spaces import Discrete

import cvxbirl as cb


def lake():
    return gym.make("FrozenLake-v1", is_slippery=False)


class StepCost(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.cost = 0.25

    def reward(self, reward):
        return reward - self.cost


class HolePenalty(gym.RewardWrapper):
    def reward(self, reward):
        return -1 if self.unwrapped.s in (5, 7, 11, 12) else reward


class LateCost(gym.RewardWrapper):
    steps = 0

    def reward(self, reward):
        self.steps += 1
        return reward - (self.steps > 10**6)


class RareSlip(gym.ActionWrapper):
    def action(self, action):
        return 0 if random.random() < 1e-9 else action


class SeededSlip(gym.ActionWrapper):
    def action(self, action):
        return 0 if self.np_random.random() < 1e-9 else action


class FinalCost(wrappers.TimeLimit):
    def step(self, action):
        state, reward, ended, cut, info = super().step(action)
        return state, reward - ended, ended, cut, info


class OtherStart(gym.Wrapper):
    def reset(self, **options):
        self.env.reset(**options)
        self.unwrapped.s = 14
        return 14, {}


class OwnLake(FrozenLakeEnv):
    def step(self, action):
        return super().step(3 - action)


def shifted(env):
    return wrappers.TransformObservation(env, lambda state: (state + 3) % 16, Discrete(16))


def turned(env):
    return wrappers.TransformAction(env, lambda action: [2, 1, 1][action], Discrete(3))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.TransformReward(env, lambda reward: -1.0),
        lambda env: wrappers.ClipReward(StepCost(env), -0.1, 0.5),
        lambda env: StepCost(wrappers.ClipReward(env, -0.1, 0.5)),
        lambda env: wrappers.Autoreset(wrappers.RecordEpisodeStatistics(gym.Wrapper(env))),
        shifted,
        turned,
        lambda env: StepCost(shifted(turned(shifted(env)))),
    ],
)
def test_the_model_agrees_with_every_step_of_the_wrapped_environment(wrap):
    env, rng = wrap(lake()), np.random.default_rng(0)
    mdp, reward = cb.from_gymnasium(env, 0.9)
    assert mdp.n_actions == env.action_space.n
    for _ in range(100):
        (state, _), ended, cut = env.reset(), False, False
        assert mdp.initial[state] == 1
        while not (ended or cut):
            action = rng.integers(mdp.n_actions)
            after, paid, ended, cut, _ = env.step(action)
            assert mdp.transitions[state * mdp.n_actions + action, 16 if ended else after] == 1
            assert reward[state, action] == paid
            state = after


@pytest.mark.parametrize(
    "wrap",
    [
        HolePenalty,
        LateCost,
        RareSlip,
        SeededSlip,
        OtherStart,
        lambda env: FinalCost(env, 10),
        lambda env: wrappers.StickyAction(env, 0.01),
        lambda env: wrappers.DelayObservation(env, 1),
        lambda env: wrappers.TransformObservation(env, lambda state: state // 4, Discrete(4)),
        lambda env: wrappers.TransformAction(env, lambda action: action + 1, Discrete(4)),
        lambda env: wrappers.TransformReward(env, lambda reward: reward + np.random.normal()),
        lambda env: wrappers.TransformReward(env, lambda reward: env.unwrapped.s),
        lambda env: OwnLake(),
        wrappers.NormalizeReward,
        wrappers.FlattenObservation,
        wrappers.TimeAwareObservation,
    ],
)
def test_what_the_table_cannot_express_is_refused_by_name(wrap):
    env = wrap(lake())
    env.reset(seed=0)
    state = env.unwrapped.s
    with pytest.raises(cb.InputError, match=type(env).__name__):
        cb.from_gymnasium(wrappers.RecordEpisodeStatistics(env), 0.9)
    assert env.unwrapped.s == state and env.unwrapped.P
