"""Maximise a function of a vector. Every call to a solver is here, and nothing knows of an MDP."""
