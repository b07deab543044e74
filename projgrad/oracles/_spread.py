"""The spread of an example's scores, to which `eps="auto"` is relative."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from projgrad._core.dtypes import compute_binary_scale, get_epsilon
from projgrad._core.pytrees import PyTree
from projgrad.solvers._batch import expand_like, sum_examples

_MASK_THRESHOLD, _MASK_RATIO = -1e8, 1e4
"""A score below the threshold, and this many times larger than its row's maximum in magnitude, is
an additive mask such as `-1e9`."""


class Spread(NamedTuple):
    value: Array
    """The root mean square of the deviations. For constant scores, their magnitude, or 1."""
    deviations: PyTree
    """The deviations divided by `value`, and 0 for entries that do not count."""
    degrees_of_freedom: Array
    """The number of independent deviations, or 0 for constant scores."""


def _reduce_max(parts: list[Array], batch_ndim: int) -> Array:
    maxima = (x.max(tuple(range(batch_ndim, x.ndim)), initial=-jnp.inf) for x in parts)
    return functools.reduce(jnp.maximum, maxima)


def compute_spread(scores: PyTree, batch_ndim: int, is_centered: bool) -> Spread:
    """Measure the finite `scores` of each example, from their row's mean if `is_centered`.

    Rows are along the last axis. No intermediate value overflows.
    """
    parts, structure = jax.tree.flatten(scores)
    parts = [part[..., None] if part.ndim == batch_ndim else part for part in parts]
    maxima = [jnp.where(jnp.isfinite(x), x, -jnp.inf).max(-1, keepdims=True) for x in parts]
    magnitude = jnp.nan_to_num(abs(_reduce_max(maxima, batch_ndim)), posinf=0)
    masks, half_gaps = [], []
    for x, maximum in zip(parts, maxima, strict=True):
        masks.append(
            jnp.isfinite(x) & (x >= jnp.minimum(_MASK_THRESHOLD, -_MASK_RATIO * abs(maximum)))
        )
        origin = jnp.maximum(maximum, jnp.finfo(x.dtype).min) if is_centered else 0
        half_gaps.append(jnp.where(masks[-1], x / 2 - origin / 2, 0))
    max_gap = _reduce_max(list(map(abs, half_gaps)), batch_ndim).clip(0)
    scale = compute_binary_scale(max_gap)

    deviations, counts = [], []
    for gaps, mask in zip(half_gaps, masks, strict=True):
        gaps, count = (
            gaps * expand_like(scale, gaps),
            mask.astype(gaps.dtype).sum(-1, keepdims=True),
        )
        mean = gaps.sum(-1, keepdims=True) / count.clip(1) if is_centered else 0
        deviations.append(jnp.where(mask, gaps - mean, 0))
        counts.append((count - int(is_centered)).clip(0))
    is_constant = max_gap <= 2 * get_epsilon(max_gap.dtype) * magnitude
    count = jnp.where(is_constant, 0, sum_examples(counts, batch_ndim))
    squares = sum_examples([x * x for x in deviations], batch_ndim)
    rms = jnp.where(is_constant, jnp.inf, jnp.sqrt(squares / count.clip(1)))
    value = jnp.where(is_constant, jnp.where(magnitude > 0, magnitude, 1), rms / scale * 2)
    pairs = zip(deviations, jax.tree.leaves(scores), strict=True)
    deviations = [(x / expand_like(rms, x)).reshape(part.shape) for x, part in pairs]
    limits = jnp.finfo(value.dtype)
    value = value.clip(limits.tiny, 1 / limits.tiny)
    return Spread(value, jax.tree.unflatten(structure, deviations), count)
