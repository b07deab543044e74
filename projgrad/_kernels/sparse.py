"""Keeping the `k` largest entries of each vector. Among equal entries, the first are kept."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.dtypes import to_ordered_bits
from projgrad._kernels.top_k import find_cutoff
from projgrad._kernels.vectors import Vectors

_MAX_PAIRWISE_LENGTH = 16
"""Up to this group size, comparing every pair of entries takes one pass over memory."""


def _find_key_cutoff(keys: Vectors, k: Array, high: Array, guess: Any) -> tuple[Array, Array]:
    """Apply `find_cutoff` to non-negative integer `keys`."""
    return find_cutoff(
        lambda cutoff: keys.map(jnp.greater, cutoff).sum_fused()[0], k, keys.length, -1, high, guess
    )


def _get_reversed_indices(x: Vectors) -> Vectors:
    """Number the entries of each vector from its length down to 1."""
    shapes = [
        [n if x.axes is None or axis in x.axes else 1 for axis, n in enumerate(leaf.shape)]
        for leaf in x.leaves
    ]
    offsets = itertools.accumulate(map(math.prod, shapes), initial=0)
    indices = (jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape) for shape in shapes)
    return x.replace_leaves([x.length - o - i for i, o in zip(indices, offsets, strict=False)])


def keep_largest(x: Vectors, magnitudes: Vectors, k: ArrayLike) -> Vectors:
    """Zero all entries of `x` but those with the `k` largest non-negative `magnitudes`."""
    count = jnp.clip(jnp.asarray(k), 0, x.length).astype(jnp.int32)
    keys, max_abs = magnitudes.map(to_ordered_bits), magnitudes.max_abs()
    high, indices = to_ordered_bits(max_abs), _get_reversed_indices(x)
    cutoff, kept_count = _find_key_cutoff(keys, count, high, high - (3 << jnp.finfo(x.dtype).nmant))
    tie_count = jnp.where(cutoff > 0, count - kept_count, 0)
    length = jnp.full_like(kept_count, x.length)

    def find_last_tie() -> Array:
        tied_indices = indices.where(keys.map(jnp.equal, cutoff), 0)
        return _find_key_cutoff(tied_indices, tie_count, length, length - 1)[0]

    last_tie = cond(max_over_vmap(tie_count > 0), find_last_tie, lambda: length)
    cutoff = jnp.where(count == x.length, -1, cutoff)  # Then zeros too have the derivative 1.
    is_kept = keys.map(lambda key, i: key > jnp.where(i > last_tie, cutoff - 1, cutoff), indices)
    return x.where(is_kept, 0).where((jnp.asarray(k) >= 0) & ~jnp.isnan(max_abs), jnp.nan)


def keep_largest_in_groups(x: Array, n: Array, m: int, axis: int) -> Array:
    """Zero all but the `n` largest magnitudes in each group of `m` entries along `axis`."""
    groups = x.reshape(-1, m, math.prod(x.shape[axis % x.ndim + 1 :]))
    if m > _MAX_PAIRWISE_LENGTH:
        vectors = Vectors.from_arrays([groups], (1,))
        return keep_largest(vectors, abs(vectors), n).leaves[0].reshape(x.shape)
    magnitudes, indices = abs(groups), jnp.arange(m)[None, :, None]
    rank = sum(
        jnp.where(indices > i, other >= magnitudes, other > magnitudes).astype(jnp.int32)
        for i, other in enumerate(magnitudes[:, i : i + 1] for i in range(m))
    )
    kept = jnp.where(
        (rank < n.astype(jnp.int32)) | jnp.isnan(groups),
        groups,
        jnp.where(n >= 0, 0, jnp.nan).astype(x.dtype),
    )
    return lax.optimization_barrier(kept).reshape(x.shape)
