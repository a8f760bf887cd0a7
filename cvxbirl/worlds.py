"""Seeded problems with a known reward, and experts to act in them."""

from cvxbirl.studies.worlds import (
    demonstrate,
    gridworld,
    machine_replacement,
    objectworld,
    random_model,
    road_network,
)

__all__ = [
    "demonstrate",
    "gridworld",
    "machine_replacement",
    "objectworld",
    "random_model",
    "road_network",
]
