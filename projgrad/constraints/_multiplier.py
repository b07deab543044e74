"""The method of `constrain`: removing from the gradient what the constraint absorbs.

With `n` the direction of the Lagrange multiplier `lam`, which is normal to the set:

    c    = -<g, n>                  how hard this gradient pushes on the set
    h    = g + lam * c / mean(c)    what the optimizer sees
    u    = optimizer(h)
    z    = P(x + u + t * lam)       t = mean|u| / mean|h| estimates the optimizer's step size
    lam += rate * (x + u - z) / t

On average `h = g + lam`. At a fixed point `u = 0`, so `g + lam = 0` with `lam` normal to the set,
which are the KKT conditions. The factor `c / mean(c)` applies the multiplier when the gradient
pushes and only then, so an absent gradient stays zero and momentum never integrates `lam` alone.
The offset `t * lam` keeps the parameters on the active face, and on a curved set it damps the step
as the projection of a full gradient step would. Any positive `t` has the same fixed points.

Where the normal has a closed form, `lam` is not stored: it is a scalar for an L2 ball, and on a
manifold `h` is the tangent projection of `g`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.dtypes import compute_binary_scale
from projgrad._core.sharding import get_varying_axes
from projgrad._kernels.reductions import SUM
from projgrad._kernels.vectors import Vectors
from projgrad.constraints._rounding import (
    Projected,
    Proposal,
    StepResult,
    apply_update,
    as_vectors,
    compute_feasible_update,
)
from projgrad.constraints._state import GroupState, Statistics
from projgrad.sets._base import SupportsFrozenLeaves, SupportsRadialNormal, SupportsTangent

_RATE = 0.1
"""The weight of one step in the multiplier and in the running means."""

_MAX_GROWTH = 10.0
"""A sample counts as at most this multiple of its running mean, which limits a spike's effect."""

_MAX_RATIO = 1.25
"""The limit of `|lam| / mean(c)`. The ratio is 1 at the optimum, and more reverses the push.

The limit prevents windup from an infeasible start, a shrinking set, rounding or long steps.
"""

_MAX_OFFSET = 0.5
"""The limit of `t |lam| / |x|` for a stored multiplier. Adam's `t` is unbounded at an optimum."""

_MAX_GAIN = 0.5
"""The largest fraction of the multiplier's error that one step corrects when `t` is limited."""

type Leaves = tuple[Array, ...]


def needs_stored_multiplier(bound_set: Any) -> bool:
    return not (isinstance(bound_set, SupportsTangent) or _is_radial(bound_set))


def _is_radial(bound_set: Any) -> bool:
    return isinstance(bound_set, SupportsRadialNormal)


def init_statistics(bound_set: Any, x: Vectors) -> Statistics | None:
    """Return zero statistics, or None for an affine set, which has no curvature to damp."""
    is_radial = _is_radial(bound_set)
    if isinstance(bound_set, SupportsTangent) and not is_radial:
        return None
    zeros = functools.partial(jnp.zeros, x.reduced_shape, x.dtype)
    return Statistics(
        zeros(),
        zeros(),
        zeros(),
        multiplier=zeros() if is_radial and bound_set.is_convex else None,
        is_frozen=jnp.zeros(len(x.leaves), bool) if is_radial and len(x.leaves) > 1 else None,
    )


def _multiply(a: Vectors, b: Vectors) -> Vectors:
    return a.map(lambda v, w: (v.conj() * w).real, b)


def _sum_by_leaf(bound_set: Any, terms: dict[str, Vectors]) -> dict[str, Array]:
    """Sum each term in one pass. The results have a leading axis for the leaves."""
    first, *others = terms.values()
    sums = dict(zip(terms, first.reduce_leaves(SUM, *others), strict=True))
    # Inside `shard_map`, a box may be partitioned over devices, which must agree on its state.
    return lax.psum(sums, get_varying_axes(sums)) if bound_set.is_separable else sums


def _replace_non_finite(value: Array, default: Any) -> Array:
    return jnp.where(jnp.isfinite(value), value, default)


def limit_sample(sample: Array, scale: Array) -> Array:
    """Clip `sample` to a multiple of `scale`, unless that is 0, as before the first sample."""
    return jnp.where(scale > 0, jnp.clip(sample, -_MAX_GROWTH * scale, _MAX_GROWTH * scale), sample)


def update_mean(mean: Array, sample: Array, has_gradient: Array) -> Array:
    """Add `sample` to a running mean that decays only in steps that have a gradient.

    With sparse gradients and momentum, `mean|u|` is then the whole movement for each gradient.
    """
    return _replace_non_finite(mean + _RATE * (sample - jnp.where(has_gradient, mean, 0)), mean)


def project_finite_tangent(bound_set: SupportsTangent, x: Vectors, g: Vectors) -> Vectors:
    """Project `g` onto the tangent space. Non-finite entries pass through, and affect no other."""
    is_finite = g.map(jnp.isfinite)
    return bound_set.project_tangent(x, g.where(is_finite, 0)).where(is_finite, g)


def _get_normal(bound_set: Any, x: Vectors, stored: Leaves, scale: Array) -> Vectors:
    """Return a vector along the outward normal, with entries whose squares are in range."""
    if not _is_radial(bound_set):
        return x.replace_leaves(stored) * scale
    offset, radius = bound_set.get_radial_normal(x)
    return offset * jnp.where(radius > 0, 1 / radius, 0)


class Correction(NamedTuple):
    """What `correct_gradient` passes to the rest of the step. Scalars are for each vector."""

    gradient: Leaves
    """`h`, in the dtype of the gradient."""
    has_gradient: Any = None
    normal_gradient: Any = None
    """The new `mean(c)`."""
    scale: Any = None
    """The factor from the stored multiplier to the result of `_get_normal`."""
    normal_length: Any = None
    multiplier: Any = None
    """`|lam|`, within its limit."""


def correct_gradient(
    bound_set: Any, x: Vectors, gradient: Leaves, stored: Leaves, old: Statistics | None
) -> Correction:
    """Compute the gradient that the inner optimizer sees."""
    g = as_vectors(gradient, x)

    def cast(h: Vectors) -> Leaves:
        return h.map(lambda v, like: v.astype(like.dtype), x.replace_leaves(gradient)).leaves

    if old is None:
        return Correction(cast(project_finite_tangent(bound_set, x, g)))
    magnitude = abs(old.normal_gradient) + old.gradient_norm
    scale = lax.optimization_barrier(compute_binary_scale(magnitude))
    normal = _get_normal(bound_set, x, stored, scale)
    # Each entry of a box is its own constraint, so its multiplier waits for its own gradient.
    present = normal.where(g.map(jnp.not_equal, 0), 0) if bound_set.is_separable else normal
    terms = {"product": _multiply(g, normal), "square": _multiply(normal, normal)}
    if bound_set.is_separable:
        terms["present_square"] = _multiply(present, present)
    sums = _sum_by_leaf(bound_set, terms)
    length = jnp.sqrt(sums["square"].sum(0))
    has_gradient = sums["product"].any(0) | (length == 0)
    parts = sums["product"], sums.get("present_square", sums["square"])
    is_frozen = False if old.is_frozen is None else old.is_frozen
    product, square = (jnp.where(is_frozen, 0, part).sum(0) for part in parts)
    push = _replace_non_finite(-product / square * length, old.normal_gradient)
    limited_push = limit_sample(push, magnitude)
    mean_push = update_mean(old.normal_gradient, limited_push, has_gradient)

    if _is_radial(bound_set) and old.multiplier is None:
        # The offset only damps the step here. The largest curvature may exceed the mean.
        multiplier = jnp.maximum(mean_push, 0) * (
            2 if isinstance(bound_set, SupportsTangent) else 1
        )
        coefficient = push
    else:
        multiplier = length / scale if old.multiplier is None else old.multiplier
        multiplier = jnp.fmin(multiplier, _MAX_RATIO * jnp.maximum(mean_push, 0))
        coefficient = jnp.where(mean_push > 0, multiplier / mean_push * limited_push, 0)
    if isinstance(bound_set, SupportsTangent):
        h = project_finite_tangent(bound_set, x, g)
    else:
        h = g + present * lax.optimization_barrier(_replace_non_finite(coefficient / length, 0))
    return Correction(cast(h), has_gradient, mean_push, scale, length, multiplier)


def compute_radial_multiplier(
    x: Vectors, radius: Array, c: Correction, normal_update: Array, x_norm: Array, t: Array
) -> Array:
    """Return the multiplier of an L2 ball, from the first-order residual of its projection."""
    rounding = 4 * x.tolerance * jnp.maximum(x_norm, radius)
    distance = jnp.maximum(radius * (1 - c.normal_length) - rounding, 0)
    target = jnp.maximum(c.multiplier + (normal_update - distance) / t, 0)
    return _replace_non_finite(c.multiplier + _RATE * (target - c.multiplier), 0)


def update_stored_multiplier(
    bound_set: Any, lam: Vectors, residual: Vectors, h: Vectors, t: Array, step_size: Array
) -> Vectors:
    """Move `lam` toward the projection's `residual`, in the units of the gradient `h`."""
    rate, inverse_t = lax.optimization_barrier(
        (jnp.minimum(_RATE, _MAX_GAIN * t / step_size), 1 / t)
    )
    target = residual * inverse_t
    if bound_set.is_separable:
        # One `t` serves entries of any scale. With its own, an entry could not exceed this.
        limit = (abs(lam) + abs(h)).where(h.map(jnp.not_equal, 0), jnp.inf)
        target = target.map(lambda v, limit: jnp.clip(v, -limit, limit), limit)
    return lam + (target - lam) * rate


def update_norms(old: Statistics, c: Correction, sums: dict[str, Array]) -> Statistics:
    """Add this step's norms to the running means. A leaf with no update does not count."""
    u_norm, h_norm = sums["u"].sum(0), jnp.where(sums["u"] == 0, 0, sums["h"]).sum(0)
    update_norm, gradient_norm = (
        update_mean(mean, limit_sample(sample, mean), c.has_gradient)
        for mean, sample in [(old.update_norm, u_norm), (old.gradient_norm, h_norm)]
    )
    return Statistics(update_norm, gradient_norm, c.normal_gradient)


class PendingStep(NamedTuple):
    """What `propose_step` passes to `finish_step`."""

    proposal: Proposal
    statistics: Any = None
    is_valid: Any = None
    t: Any = None
    weight: Any = None
    """The factor from the result of `_get_normal` to `lam`."""
    has_signal: Any = None
    """Which leaves have a non-zero corrected gradient."""


def propose_step(
    bound_set: Any, x: Vectors, update: Leaves, c: Correction, stored: Leaves, state: GroupState
) -> PendingStep:
    """Compute `x + u + t * lam` from the inner optimizer's update, and the new statistics."""
    u, old = as_vectors(update, x), state.statistics
    if old is None:
        return PendingStep(Proposal(apply_update(x, u).leaves, state.set_state))
    h, normal = as_vectors(c.gradient, x), _get_normal(bound_set, x, stored, c.scale)
    terms = {"u": abs(u), "h": abs(h)}
    if stored or bound_set.get_radial_normal(x)[0] is not x:
        terms["x"] = _multiply(x, x)
    if old.multiplier is not None:
        terms["normal"] = _multiply(u, normal)
    sums = _sum_by_leaf(bound_set, terms)
    new, u_norm = update_norms(old, c, sums), sums["u"].sum(0)
    x_norm = jnp.sqrt(sums["x"].sum(0)) if "x" in sums else jnp.zeros((), x.dtype)
    # A zero update is a step that the optimizer skipped, which says nothing about `lam`. In a
    # joint vector that moves, a leaf with no update is most likely frozen.
    is_idle = (u_norm != 0)[None] & (sums["u"] == 0)

    t = new.update_norm / new.gradient_norm
    if stored:
        max_offset = jnp.maximum(_MAX_OFFSET * x_norm, new.update_norm / x.length**0.5)
        t = jnp.fmin(t, max_offset / c.multiplier)
    t = jnp.where(u_norm != 0, _replace_non_finite(t, 0), 0)
    weight = lax.optimization_barrier(_replace_non_finite(c.multiplier / c.normal_length, 0))
    offset_weights = jnp.where(is_idle, 0, _replace_non_finite(t * weight, 0)[None])
    # The parameters and the multiplier are overwritten in place only if neither reads the other.
    free = apply_update(x, u + normal * x.unstack_leaves(offset_weights))
    free = lax.optimization_barrier(free) if bound_set.is_separable else free
    can_freeze = len(x.leaves) > 1 and isinstance(bound_set, SupportsFrozenLeaves)

    if old.is_frozen is not None:
        new = new._replace(is_frozen=is_idle)
    if old.multiplier is not None:
        radius = bound_set.get_radial_normal(x)[1]
        normal_update = sums["normal"].sum(0) / c.normal_length
        multiplier = compute_radial_multiplier(x, radius, c, normal_update, x_norm, t)
        new = new._replace(multiplier=multiplier)
    proposal = Proposal(free.leaves, state.set_state, is_idle if can_freeze else None)
    is_valid = (u_norm != 0) & jnp.isfinite(u_norm)
    return PendingStep(proposal, new, is_valid, t, weight, sums["h"] != 0)


class Step(NamedTuple):
    result: StepResult
    statistics: Statistics | None
    multiplier: Leaves


def finish_step(
    bound_set: Any,
    x: Vectors,
    pending: PendingStep,
    projected: Projected,
    c: Correction,
    stored: Leaves,
    state: GroupState,
) -> Step:
    """Compute the feasible update, and update a stored multiplier from the residual."""
    proposal, new, is_valid, t, weight, has_signal = pending
    result, residual = compute_feasible_update(bound_set, x, proposal, projected)
    if new is None:
        return Step(result, None, ())
    if result.has_failed is not None:
        is_valid &= ~result.has_failed
    if stored:
        lam, h = _get_normal(bound_set, x, stored, c.scale) * weight, as_vectors(c.gradient, x)
        step_size = new.update_norm / new.gradient_norm
        value = update_stored_multiplier(bound_set, lam, residual, h, t, step_size)
        if projected.is_frozen is not None:
            # Give leaves with no gradient a small one. Only a leaf that is not frozen will move.
            probe = lax.optimization_barrier(_RATE * c.multiplier / x.length**0.5)
            value = lam.where(x.unstack_leaves(has_signal), probe).where(projected.is_frozen, value)
        learns = lax.optimization_barrier(is_valid & (t > jnp.finfo(t.dtype).tiny))
        stored = value.where(learns, x.replace_leaves(stored)).leaves
    statistics = jax.tree.map(functools.partial(jnp.where, is_valid), new, state.statistics)
    return Step(result, statistics, stored)
