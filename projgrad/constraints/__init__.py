"""Constraints on a parameter tree, and the Optax transformations that enforce them."""

from projgrad.constraints._constrain import constrain
from projgrad.constraints._diagnostics import get_diagnostics
from projgrad.constraints._lagrangian import Lagrangian, LagrangianState
from projgrad.constraints._migration import migrate_state
from projgrad.constraints._project_onto import project_onto
from projgrad.constraints._rules import (
    Constraints,
    Jointly,
    PerLeaf,
    evaluate_penalties,
    project,
    violation,
)
from projgrad.constraints._state import ConstrainState, Diagnostics, ProjectOntoState
from projgrad.constraints._summary import summarize_constraints

__all__ = [
    "ConstrainState",
    "Constraints",
    "Diagnostics",
    "Jointly",
    "Lagrangian",
    "LagrangianState",
    "PerLeaf",
    "ProjectOntoState",
    "constrain",
    "evaluate_penalties",
    "get_diagnostics",
    "migrate_state",
    "project",
    "project_onto",
    "summarize_constraints",
    "violation",
]
