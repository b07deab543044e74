"""Isotonic regression of one vector, by the pool adjacent violators algorithm."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from projgrad._core.control_flow import fori_loop
from projgrad._core.derivatives import attach_jvp


def _pool_adjacent_violators(x: Array) -> tuple[Array, Array]:
    """Return the mean of each entry's pool, and the index at which that pool starts."""

    def body_fn(_: Array, state: tuple) -> tuple:
        # The current pool spans [start, end). A closed pool is stored at its last index.
        means, starts, mean, start, end, last_mean, last_start = state
        merges = (start > 0) & (last_mean > mean)
        fraction = (start - last_start).astype(x.dtype) / (end - last_start).astype(x.dtype)
        pooled = jnp.minimum(mean + 2 * fraction * (last_mean / 2 - mean / 2), last_mean)
        means, starts = means.at[end - 1].set(mean), starts.at[end - 1].set(start)
        advances = ~merges & (end < x.size)
        mean = jnp.where(merges, pooled, jnp.where(advances, x[end], mean))
        start = jnp.where(merges, last_start, jnp.where(advances, end, start))
        end += advances.astype(jnp.int32)
        return means, starts, mean, start, end, means[start - 1], starts[start - 1]

    zero = jnp.int32(0)
    state = jnp.zeros_like(x), jnp.zeros(x.size, jnp.int32), x[0], zero, zero + 1, x[0], zero
    means, starts = fori_loop(0, 2 * x.size, body_fn, state)[:2]
    # Pools nest, so the least start stored at or after an index is that of its own pool.
    starts = lax.cummin(starts, reverse=True)
    return means[jnp.searchsorted(starts, starts, "right") - 1], starts


def _isotonic_jvp(z: Array, inputs: tuple, tangents: tuple) -> Array:
    (starts, _), (_, dx) = inputs, tangents
    totals, sizes = (jax.ops.segment_sum(v, starts, z.size)[starts] for v in (dx, jnp.ones_like(z)))
    return totals / sizes


def project_isotonic(x: Array) -> Array:
    """Return the non-decreasing vector nearest to `x`, of shape `[n]`."""
    means, starts = _pool_adjacent_violators(lax.stop_gradient(x))
    return attach_jvp(_isotonic_jvp, jnp.where(jnp.isnan(x).any(), jnp.nan, means), starts, x)
