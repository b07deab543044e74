"""The direct gradient in closed form: under Gumbel noise, an argmax follows a softmax."""

import jax
import jax.numpy as jnp
from jax import Array

_MIN_CHANGE = 1e-6
"""The least change in a probability that counts, relative to the tilt if that is below 1."""


def _compute_softmax_change(logits: Array, tilt: Array) -> Array:
    """Return `softmax(logits + tilt) - softmax(logits)`, accurately even for a small `tilt`.

    The largest of `logits` must be 0.
    """
    is_small_tilt = jnp.abs(tilt).max() < 1
    weights, tilted = jnp.exp(logits), logits + tilt
    # Subtracting a multiple of `weights` from the tilted weights leaves the result unchanged. For
    # a small tilt, subtract `weights` itself, which would otherwise cancel.
    small_change = weights * jnp.expm1(jnp.minimum(tilt, 1))
    change = jnp.where(is_small_tilt, small_change, jnp.exp(tilted - tilted.max()))
    total, total_change = weights.sum(), change.sum()
    normalizer = jnp.where(is_small_tilt, total + total_change, total_change)
    return (change - weights * (total_change / total)) / normalizer


def compute_expected_difference(
    eps: Array, scale: Array, central: bool, scores: Array, losses: Array
) -> tuple[Array, Array]:
    """Return one example's expected finite difference, and whether it exceeds rounding level.

    `losses` is 0 at the prediction.
    """
    is_padding = scores.max() == -jnp.inf
    logits = jnp.where(is_padding, 0, scores - jnp.where(is_padding, 0, scores.max())) / scale
    tilt = jnp.where(scores == -jnp.inf, 0, losses) * (eps / scale)
    change = _compute_softmax_change(logits, tilt)
    change = (change - _compute_softmax_change(logits, -tilt)) / 2 if central else change
    return change / eps, abs(change).max() > _MIN_CHANGE * jnp.minimum(abs(tilt).max(), 1)


def _compute_sigmoid_change(x: Array, tilt: Array) -> Array:
    """Return `sigmoid(x + tilt) - sigmoid(x)` as a product, which has no cancellation."""
    low, high = x + jnp.minimum(tilt, 0), x + jnp.maximum(tilt, 0)
    return -jnp.sign(tilt) * jnp.expm1(-abs(tilt)) * jax.nn.sigmoid(high) * jax.nn.sigmoid(-low)


def compute_zero_one_difference(
    eps: Array, scale: Array, central: bool, scores: Array, label: Array
) -> tuple[Array, Array]:
    """Return `compute_expected_difference` for the 0-1 loss, in the passes of a cross-entropy.

    The tilt changes only the probability of an error, and not the distribution of the errors.
    """
    is_label = jnp.arange(scores.size, dtype=jnp.int32) == label
    others, limits = jnp.where(is_label, -jnp.inf, scores), jnp.finfo(scores.dtype)
    offset = jnp.maximum(others.max(), limits.min)
    weights = jnp.exp((others - offset) / scale)
    total, tilt = weights.sum(), eps / scale
    margin = jnp.minimum((offset - scores[label]) / scale, limits.max)
    log_odds = margin + jnp.log(total)
    change = _compute_sigmoid_change(log_odds, tilt)
    change = (change - _compute_sigmoid_change(log_odds, -tilt)) / 2 if central else change
    gradient = jnp.where(is_label, -1, weights / total.clip(1)) * (change / eps)
    return gradient, abs(change) > _MIN_CHANGE * jnp.minimum(abs(tilt), 1)
