"""Linear solves, hard and soft planning, their derivatives, occupancies and sampling.

Nearly everything here is a solve with I - γT^π, so start at `Resolvent` in linear.py.

- Solving: linear.py, with small.py and kernels.py. width.py measures the model, to pick a method.
- One policy: evaluation.py, long_run.py with elimination.py, and sampling.py.
- The best policy: hard.py, with bellman.py and loops.py; and soft.py.
- Derivatives in the weights: gradients.py and variance.py.
"""
