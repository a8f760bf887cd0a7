"""Exact certificates of a policy's regret: `certify` makes them, and `verify` checks them.

certification.py asks the questions in order. reading.py and exact.py give the exact model,
bracket.py and rational.py a policy's values in it, and optimality.py and regret.py the verdict.
writing.py saves the proof, which checker.py checks with none of this code.
"""
