"""Plots for notebooks. They require Matplotlib, which the `plot` extra installs.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from projgrad.plot._curves import bias_variance, history
from projgrad.plot._multipliers import multipliers
from projgrad.plot._plane import region, trajectory
from projgrad.plot._tree import search_tree

__all__ = ["bias_variance", "history", "multipliers", "region", "search_tree", "trajectory"]
