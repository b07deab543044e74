"""Turning a projection into an update that is still feasible after `optax.apply_updates`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.rounding import round_nearest, round_next
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import Projection, SetState

_PROJECTION_ERROR = 128
"""How many eps an SVD or an iterative projection may move a point that is already in the set."""


class StepResult(NamedTuple):
    """The feasible update of one group, with the other fields of its `Projection`."""

    update: list[Array]
    set_state: SetState | None
    iteration_count: Array | None
    has_failed: Array | None
    is_active: Array | None


def as_vectors(arrays: Sequence[Array], x: Vectors) -> Vectors:
    """Return updates or gradients in the working dtype of their parameters `x`."""
    return x.map(lambda leaf, array: array.astype(leaf.dtype), x.replace_leaves(arrays))


def _add_stored(x: Array, update: Array, dtype: DTypeLike) -> Array:
    """Return what `optax.apply_updates` will store."""
    # The select keeps XLA from merging this sum with the arithmetic that made the update.
    return round_nearest(x + jnp.where(update == 0, 0, update), dtype)


def apply_update(x: Vectors, update: Vectors) -> Vectors:
    """Return the parameters that `update` would give with no constraint."""
    return x.map_components(_add_stored, update.round_to_stored())


def _round_update(z: Array, x: Array, bound: Any, other_bound: Any, dtype: DTypeLike) -> Array:
    """Return the update that takes `x` to `z`, or as near as possible between the two bounds."""
    update = z - x
    if dtype != x.dtype:
        max_value = float(jnp.finfo(dtype).max)
        update = jnp.clip(round_nearest(update, dtype), -max_value, max_value)
    stored = _add_stored(x, update, dtype)
    low, high = (stored < bound) & (stored < other_bound), (stored > bound) & (stored > other_bound)
    return jnp.where(low | high, round_next(update, dtype, jnp.where(low, 1.0, -1.0)), update)


def _compare_points(x: Vectors, free: Vectors, z: Vectors) -> tuple[Array, Array]:
    """Return which vectors are feasible with no update, and which the projection changed."""
    tolerance = max(x.tolerance, _PROJECTION_ERROR * x.eps)
    excess, update_count, change_count = (abs(z - x) - abs(x) * tolerance).sum_fused(
        free.map(jnp.not_equal, x), free.map(jnp.not_equal, z)
    )
    return lax.optimization_barrier((update_count == 0) & (excess <= 0)), change_count > 0


class Proposal(NamedTuple):
    """The input of one group's projection."""

    free: tuple[Array, ...]
    """The parameters after an unconstrained step. No other array of their size is needed."""
    set_state: SetState | None
    is_idle: Array | None = None
    """For a joint vector, which leaves had a zero update and must not move."""


class Projected(NamedTuple):
    projection: Projection
    is_frozen: Vectors | None
    """The idle leaves that the set left unchanged."""


def project_proposal(bound_set: Any, x: Vectors, proposal: Proposal) -> Projected:
    free, is_frozen = x.replace_leaves(proposal.free), None
    if proposal.is_idle is not None:
        full_set, is_idle = bound_set, x.unstack_leaves(proposal.is_idle)
        bound_set, is_frozen = cond(
            max_over_vmap(proposal.is_idle),
            lambda: full_set.exclude_frozen_leaves(x, is_idle),
            lambda: (full_set, is_idle),
        )
        free = lax.optimization_barrier(
            free.where(is_frozen.map(jnp.logical_not), full_set.get_neutral_value())
        )
    return Projected(bound_set.project_warm(free, x, proposal.set_state), is_frozen)


def compute_feasible_update(
    bound_set: Any, x: Vectors, proposal: Proposal, projected: Projected
) -> tuple[StepResult, Vectors]:
    """Return the update from the parameters `x` to the projection, and its residual."""
    (z, set_state, iteration_count, has_failed, is_active), is_frozen = projected
    free, bounds = x.replace_leaves(proposal.free), bound_set.get_rounding_bounds(z, x)
    target = z.round_to_stored_between(*bounds)
    update = target.map_components(_round_update, x, *bounds)
    if not bound_set.is_exact or (is_active is None and not bound_set.is_separable):
        is_unchanged, is_active = _compare_points(x, free, z)
        update = update if bound_set.is_exact else update.where(~is_unchanged, 0)
    if has_failed is not None:
        update = update.where(~has_failed, 0)
    if is_frozen is not None:
        update = update.where(is_frozen.map(jnp.logical_not), 0)
    result = StepResult(update.cast_to_stored(), set_state, iteration_count, has_failed, is_active)
    return result, free - target
