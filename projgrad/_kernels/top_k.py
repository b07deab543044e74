"""Finding the `k` largest of many integer keys by counting, with no sort."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from projgrad._core.control_flow import max_over_vmap, while_loop


def find_cutoff(
    count_above: Callable[[Array], Array],
    k: Array,
    length: int,
    low: Any,
    high: Array,
    initial_guess: Any,
) -> tuple[Array, Array]:
    """Search for a cutoff that at most `k` of `length` keys exceed, and `k` if ties allow.

    Every key is above `low` and at most `high`. Returns the cutoff and the number above it.
    """

    def body_fn(state: tuple) -> tuple:
        low, high, low_count, high_count, iteration = state
        # Counts fall smoothly with the key, so interpolate. Bisect in every third iteration,
        # in case they do not.
        at_low, at_high, target = (
            count.astype(jnp.float32) + 0.5 for count in (low_count, high_count, k)
        )
        fraction = jnp.log1p((at_low - target) / target) / jnp.log1p((at_low - at_high) / at_high)
        half_width = (high >> 1) - (low >> 1)  # The full width may overflow.
        step = (fraction * half_width.astype(jnp.float32)).astype(high.dtype)
        step = jnp.where(
            (iteration % 3 == 0) | (low_count == length),
            half_width,
            2 * jnp.minimum(step, half_width),
        )
        middle = jnp.where(iteration == 0, initial_guess, low + step)
        middle = jnp.minimum(jnp.maximum(jnp.minimum(middle, high - 1), low + 1), high)
        count = count_above(middle)
        pairs = (low, middle), (middle, high), (low_count, count), (count, high_count)
        return *(jnp.where(count <= k, *pair) for pair in pairs), iteration + 1

    def cond_fn(state: tuple) -> Array:
        low, high, _, high_count, _ = state
        return max_over_vmap((high_count < k) & (high > low + 1))

    zeros = jnp.zeros(high.shape, jnp.int32)
    initial_state = jnp.full_like(high, low), high, zeros + length, zeros, jnp.int32(0)
    _, cutoff, _, high_count, _ = while_loop(cond_fn, body_fn, initial_state)
    return cutoff, high_count
