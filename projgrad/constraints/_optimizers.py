"""What `constrain` needs to know about the optimizer that it wraps."""

from collections.abc import Mapping
from typing import Any

import jax
import optax
from jax.extend.core import Jaxpr, jaxprs_in_params

from projgrad._core.pytrees import PyTree
from projgrad.constraints._state import find_nodes

_LINE_SEARCH = (
    "optax.lbfgs or a line search: the corrected gradient is not that of the loss. Use a "
    "first-order optimizer."
)
_UNSUPPORTED = {
    optax.contrib.ScheduleFreeState: (
        "optax.contrib.schedule_free: the parameters that it evaluates come from a hidden sequence "
        "that would leave the set. Use its base optimizer with a decaying schedule."
    ),
    optax.contrib.DifferentiallyPrivateAggregateState: (
        "optax.contrib.dpsgd, which takes a gradient for each example. Aggregate first: "
        "optax.chain(optax.contrib.differentially_private_aggregate(...), pg.constrain(...))."
    ),
    optax.ScaleByLBFGSState: _LINE_SEARCH,
    optax.ScaleByZoomLinesearchState: _LINE_SEARCH,
    optax.ScaleByBacktrackingLinesearchState: _LINE_SEARCH,
}


def check_optimizer(state: optax.OptState, extra_args: Mapping[str, Any]) -> None:
    """Raise if the optimizer with this state cannot reach the optimum inside `constrain`."""
    if nodes := find_nodes(state, tuple(_UNSUPPORTED)):
        raise ValueError(f"constrain cannot wrap {_UNSUPPORTED[type(nodes[0])]}")
    if "grad_fn" in extra_args and find_nodes(state, (optax.contrib.SAMState,)):
        raise ValueError(
            "constrain cannot wrap optax.contrib.sam with opaque_mode=True, which computes its own "
            "gradients. Put it inside: optax.contrib.sam(pg.constrain(optimizer, rules), ...)."
        )


def _has_matrix_product(jaxpr: Jaxpr) -> bool:
    return any(
        (eqn.primitive.name == "dot_general" and eqn.outvars[0].aval.size > 1)  # type: ignore[attr-defined]
        or any(map(_has_matrix_product, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def has_diagonal_preconditioner(optimizer: Any, state: optax.OptState, params: PyTree) -> bool:
    """Return whether the optimizer's update multiplies no matrices, unlike Muon's or Shampoo's.

    Such an optimizer scales each entry by a positive factor, so on a box the plain projection
    already converges to the optimum. The answer is false for one that needs extra arguments.
    """
    try:
        return not _has_matrix_product(
            jax.make_jaxpr(optimizer.update)(params, state, params).jaxpr
        )
    except TypeError, ValueError:
        return False
