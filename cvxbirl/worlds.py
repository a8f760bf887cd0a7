"""Seeded problems with a known reward, and experts to act in them."""

from cvxbirl.studies.worlds import (
    WORLDS,
    demonstrate,
    gridworld,
    highway,
    machine_replacement,
    objectworld,
    random_model,
    road_network,
)

__all__ = [
    "WORLDS",
    "demonstrate",
    "gridworld",
    "highway",
    "machine_replacement",
    "objectworld",
    "random_model",
    "road_network",
]
