"""Solvers, which map scores to the indicator of the highest-scoring structure."""

from projgrad.solvers._arborescence import Arborescence
from projgrad.solvers._assignment import Assignment
from projgrad.solvers._base import Solver
from projgrad.solvers._functions import Custom, External
from projgrad.solvers._paths import BestPath
from projgrad.solvers._selection import Argmax, Knapsack, TopK
from projgrad.solvers._sequences import Alignment, Chain
from projgrad.solvers._shortest_paths import GridPath, ShortestPath
from projgrad.solvers._spanning import SpanningTree

__all__ = [
    "Alignment",
    "Arborescence",
    "Argmax",
    "Assignment",
    "BestPath",
    "Chain",
    "Custom",
    "External",
    "GridPath",
    "Knapsack",
    "ShortestPath",
    "Solver",
    "SpanningTree",
    "TopK",
]
