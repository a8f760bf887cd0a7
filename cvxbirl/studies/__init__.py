"""Worlds, metrics, comparisons, sweeps, plots and the report."""
