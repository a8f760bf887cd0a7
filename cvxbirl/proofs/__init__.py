"""Exact certificates of a policy's regret: `certify` makes them, and `verify` checks them.

certification.py asks the questions in order. reading.py and exact.py give the exact model;
bracket.py, classes.py and rational.py a policy's values in it; optimum.py the best policy; and
optimality.py and regret.py the verdict. For intervals.py, those parts are played by uncertain.py,
robust.py and within.py. writing.py saves the evidence, which checker.py checks with none of this
code.
"""
