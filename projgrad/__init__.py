"""Constrained training and direct loss minimization for JAX and Optax."""

import importlib
from types import ModuleType

from projgrad import noise, oracles, penalties, protocols, sets, solvers, testing
from projgrad.constraints import (
    ConstrainState,
    Constraints,
    Diagnostics,
    Jointly,
    Lagrangian,
    LagrangianState,
    PerLeaf,
    ProjectOntoState,
    constrain,
    evaluate_penalties,
    get_diagnostics,
    migrate_state,
    project,
    project_onto,
    summarize_constraints,
    violation,
)
from projgrad.direct import (
    AdaptiveEps,
    DirectLossState,
    ap_loss,
    differentiable_argmax,
    direct_loss,
    direct_loss_grad,
    perceptron_loss,
    structured_hinge_loss,
)
from projgrad.policy import (
    BeamSearchResult,
    SearchResult,
    SearchTree,
    Trajectory,
    direct_policy_beam_search,
    direct_policy_loss,
    direct_policy_search,
)

__version__ = "0.2.0"

__all__ = [
    "AdaptiveEps",
    "BeamSearchResult",
    "ConstrainState",
    "Constraints",
    "Diagnostics",
    "DirectLossState",
    "Jointly",
    "Lagrangian",
    "LagrangianState",
    "PerLeaf",
    "ProjectOntoState",
    "SearchResult",
    "SearchTree",
    "Trajectory",
    "ap_loss",
    "constrain",
    "differentiable_argmax",
    "direct_loss",
    "direct_loss_grad",
    "direct_policy_beam_search",
    "direct_policy_loss",
    "direct_policy_search",
    "evaluate_penalties",
    "get_diagnostics",
    "migrate_state",
    "noise",
    "oracles",
    "penalties",
    "perceptron_loss",
    "project",
    "project_onto",
    "protocols",
    "sets",
    "solvers",
    "structured_hinge_loss",
    "summarize_constraints",
    "testing",
    "violation",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # It needs Matplotlib, so it loads at its first use.
        return importlib.import_module("projgrad.plot")
    raise AttributeError(f"module 'projgrad' has no attribute {name!r}")
