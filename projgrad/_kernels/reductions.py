"""Several reductions over the same axes in one pass over memory.

XLA's GPU back end fuses plain reductions. Its CPU back end materializes the operand of a plain
reduction and fuses only that of a variadic one, which it accumulates sequentially. So on a CPU
the variadic reduction runs over short blocks.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._kernels.platform import dispatch_by_platform

_LAST_AXIS_BLOCK_SIZE, _OTHER_AXIS_BLOCK_SIZE, _LANE_COUNT = 128, 16, 8
"""The largest blocks that XLA vectorizes well. Short blocks also limit the rounding error."""


class Reduction(NamedTuple):
    """A reduction: its binary operator, its form along axes, and its identity for a dtype."""

    combine: Callable[[Array, Array], Array]
    reduce: Callable[..., Array]
    get_identity: Callable[[np.dtype], np.ndarray]


def _get_min_integer(dtype: np.dtype) -> np.ndarray:
    return np.array(np.iinfo(dtype).min, dtype)


SUM = Reduction(lax.add, lambda x, **kw: x.sum(dtype=x.dtype, **kw), lambda t: np.zeros((), t))
MAX = Reduction(
    lax.max, lambda x, **kw: x.max(initial=_get_min_integer(x.dtype), **kw), _get_min_integer
)
type _Axes = tuple[int, ...] | None


def _reduce_blocks(ops: Sequence[Reduction], arrays: Sequence[Array], axis: int) -> Sequence[Array]:
    """Shorten `axis` by reducing each of its blocks."""
    shape = arrays[0].shape
    length, lane_count = shape[axis], 1
    float_count = sum(x.dtype.kind == "f" for x in arrays)
    block_size = _OTHER_AXIS_BLOCK_SIZE // (2 if float_count > 2 else 1)
    if axis == len(shape) - 1:
        # XLA vectorizes a long block only for several arrays, of which at most one holds floats.
        needs_lanes = len(arrays) == 1 or float_count > 1
        if needs_lanes and length >= _LANE_COUNT:
            lane_count = _LANE_COUNT
        else:
            block_size = _LAST_AXIS_BLOCK_SIZE
    block_size = min(block_size, length // lane_count)
    head_length = length - length % (block_size * lane_count)
    identities = [op.get_identity(x.dtype) for op, x in zip(ops, arrays, strict=True)]

    def combine(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        return [op.combine(*pair) for op, *pair in zip(ops, a, b, strict=True)]

    def reduce_slice(start: int, stop: int, block_size: int, lane_count: int) -> Sequence[Array]:
        blocked = (*shape[:axis], -1, block_size, lane_count, *shape[axis + 1 :])
        operands = [lax.slice_in_dim(x, start, stop, axis=axis).reshape(blocked) for x in arrays]
        results = lax.reduce(operands, identities, combine, (axis + 1,))
        if len(results) == 1:  # XLA would merge a plain reduction with the next.
            results = lax.optimization_barrier(results)
        return [x.reshape(*shape[:axis], -1, *shape[axis + 1 :]) for x in results]

    head = reduce_slice(0, head_length, block_size, lane_count)
    if head_length == length:
        return head
    tail = reduce_slice(head_length, length, length - head_length, 1)
    return [jnp.concatenate(pair, axis) for pair in zip(head, tail, strict=True)]


def _reduce_plain(ops: Sequence[Reduction], axes: _Axes, *arrays: Array) -> list[Array]:
    pairs = zip(ops, arrays, strict=True)
    return [op.reduce(x, axis=axes, keepdims=axes is not None) for op, x in pairs]


def _reduce_blocked(ops: Sequence[Reduction], axes: _Axes, *arrays: Array) -> list[Array]:
    dimensions = [(axes is None or i in axes, n) for i, n in enumerate(arrays[0].shape)]
    output_shape = [] if axes is None else [1 if reduced else n for reduced, n in dimensions]
    runs = itertools.groupby(dimensions, lambda pair: pair[0])
    merged = [(reduced, math.prod(n for _, n in run)) for reduced, run in runs]
    is_reduced, sizes = zip(*merged, strict=True)
    axes = tuple(np.flatnonzero(is_reduced).tolist())
    axis = max(axes, key=lambda i: (sizes[i] >= _LANE_COUNT, i))
    partials = _reduce_blocks(ops, [x.reshape(sizes) for x in arrays], axis)
    while partials[0].shape[axis] > 4096:
        partials = _reduce_blocks(ops, partials, axis)
    return [x.reshape(output_shape) for x in _reduce_plain(ops, axes, *partials)]


@functools.partial(jax.jit, static_argnums=(0, 2), inline=True)
def reduce_fused(ops: tuple[Reduction, ...], arrays: Sequence[Array], axes: _Axes) -> list[Array]:
    """Reduce each array over `axes`, which are kept, or to a scalar. It has no derivative."""
    arrays = lax.stop_gradient(arrays)
    plain, blocked = (functools.partial(f, ops, axes) for f in (_reduce_plain, _reduce_blocked))
    # With several devices, blocks could cross the boundaries of shards.
    if jax.device_count() > 1 or arrays[0].size == 0 or arrays[0].ndim == 0 or axes == ():
        return plain(*arrays)
    return dispatch_by_platform(*arrays, cpu=blocked, accelerator=plain)


def count_true(flags: Array, axes: _Axes = None) -> Array:
    return reduce_fused((SUM,), [flags.astype(jnp.int32)], axes)[0]
