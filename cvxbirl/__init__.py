"""Inverse reinforcement learning on tabular MDPs, with convex programs and exact proofs."""

import lazy_loader

__version__ = "0.3.0"

# The names in __init__.pyi load on first use, so that the command line starts at once.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "plots"]  # plots needs an extra
