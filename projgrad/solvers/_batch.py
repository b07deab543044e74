"""Converting a user's scores and mask to a batch of examples, and results back."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.dtypes import get_working_dtype, is_complex
from projgrad._core.pytrees import PyTree, as_arrays
from projgrad._core.sharding import get_partition, run_per_shard
from projgrad._kernels.reductions import count_true
from projgrad.protocols import HasScoreNdim, SupportsShareMask


@dataclass(frozen=True)
class Batch:
    """Examples whose scores are float32 or wider, with `-inf` for padding."""

    scores: PyTree
    shape: tuple[int, ...]
    inputs: PyTree = None
    """The scores as arrays of their original dtypes and shapes."""
    masks: PyTree = None

    @classmethod
    def from_scores(cls, scores: PyTree, where: PyTree, owner: Any) -> Batch:
        """`owner` is the solver or oracle, which declares the ranks of one example."""
        ranks = owner.score_ndim if isinstance(owner, HasScoreNdim) else 1
        inputs = _read_parts(scores, ranks, type(owner).__name__)
        ranks = jax.tree.broadcast(ranks, inputs)
        shape, dtype = _infer_batch_shape(inputs, ranks), _infer_dtype(inputs)

        def broadcast_part(part: Array, rank: int) -> Array:
            return jnp.broadcast_to(part.astype(dtype), shape + part.shape[part.ndim - rank :])

        scores = jax.tree.map(broadcast_part, inputs, ranks)
        if where is None:
            return cls(scores, shape, inputs)
        with jax.ensure_compile_time_eval():
            where = as_arrays(where)
            if isinstance(owner, SupportsShareMask) and isinstance(where, Array):
                where = owner.share_mask(where, len(shape))
            masks = jax.tree.map(read_mask, jax.tree.broadcast(where, scores), scores)
        scores = jax.tree.map(lambda s, m: jnp.where(expand_like(m, s), s, -jnp.inf), scores, masks)
        return cls(scores, shape, inputs, masks)

    @property
    def dtype(self) -> np.dtype:
        return jax.tree.leaves(self.scores)[0].dtype

    @property
    def partition(self) -> tuple[Any, ...]:
        """The explicit mesh axes that partition each batch axis."""
        return get_partition(jax.tree.leaves(self.scores)[0])[: len(self.shape)]

    @property
    def is_valid(self) -> Array:
        """Whether each example has a selectable score. The other examples are padding."""
        return self.reduce_any(jax.tree.map(lambda s: s != -jnp.inf, self.scores))

    @property
    def solver_scores(self) -> PyTree:
        """The scores with no derivative, and `inf` capped so that differences are not NaN."""
        limit = jnp.finfo(self.dtype).max
        return jax.tree.map(lambda s: jnp.minimum(jax.lax.stop_gradient(s), limit), self.scores)

    def vmap_examples(self, fn: Callable[..., Any], *shared: Any) -> Callable[..., Any]:
        """Map `fn(*shared, *example)` over the batch axes. It must close over no array."""

        def map_shard(shared: tuple, *examples: PyTree) -> Any:
            mapped: Callable[..., Any] = functools.partial(fn, *shared)
            for _ in self.shape:
                mapped = jax.vmap(mapped)
            return mapped(*examples)

        return functools.partial(run_per_shard, map_shard, self.partition, shared)

    def read_context(self, context: PyTree) -> PyTree:
        """Return `context` as arrays with the batch axes first. A scalar is shared by the batch."""

        def read_leaf(x: Array) -> Array:
            if x.ndim and x.shape[: len(self.shape)] != self.shape:
                raise ValueError(
                    f"context must start with the batch shape {self.shape}, got shape {x.shape}."
                )
            return jax.lax.stop_gradient(x if x.ndim else jnp.broadcast_to(x, self.shape))

        is_tuple = type(context) is tuple
        return jax.tree.map(
            read_leaf, tuple(map(as_arrays, context)) if is_tuple else as_arrays(context)
        )

    def reduce_any(self, flags: PyTree) -> Array:
        """Return whether each example has a true entry in `flags`."""
        rank = len(self.shape)
        counts = [count_true(x, tuple(range(rank, x.ndim))) for x in jax.tree.leaves(flags)]
        return sum_examples(counts, rank) > 0

    def has_nan(self, *others: PyTree) -> Array:
        """Return whether each example is valid and has a NaN, in its scores or in `others`."""
        return self.is_valid & self.reduce_any(jax.tree.map(jnp.isnan, (self.scores, others)))

    def mask_outputs(self, outputs: PyTree, has_nan: Array) -> PyTree:
        """Set `outputs`, shaped like the scores, to 0 at padding and to NaN where `has_nan`."""

        def mask_part(x: Array, scores: Array) -> Array:
            return set_nan(jnp.where(scores == -jnp.inf, 0, x), expand_like(has_nan, x))

        return jax.tree.map(mask_part, outputs, self.scores)

    def restore_dtypes(self, outputs: PyTree) -> PyTree:
        """Cast `outputs` to the original dtypes of the scores, where those were floats."""

        def cast_part(x: Array, original: Array) -> Array:
            return x.astype(original.dtype) if jnp.issubdtype(original.dtype, jnp.floating) else x

        return jax.tree.map(cast_part, outputs, self.inputs)


def expand_like(leading: Array, like: Array) -> Array:
    """Append axes so that values for the leading axes of `like` broadcast against it."""
    return leading.reshape(leading.shape + (1,) * (like.ndim - leading.ndim))


def sum_examples(tree: PyTree, batch_ndim: int = 0) -> Array:
    """Sum each example's entries over all leaves of `tree`."""
    sums = (x.sum(tuple(range(batch_ndim, x.ndim))) for x in jax.tree.leaves(tree))
    return functools.reduce(operator.add, sums)


def set_nan(x: Array, condition: Any) -> Array:
    """Return `x` with NaN where `condition` holds. Otherwise no NaN reaches `debug_nans`."""
    return x + 0 * jnp.where(condition, jnp.inf, 0.0)


def _read_parts(scores: PyTree, ranks: PyTree, name: str) -> PyTree:
    if isinstance(ranks, tuple) and isinstance(scores, list):
        scores = tuple(scores)
    try:
        return jax.tree.map(lambda _, part: as_arrays(part), ranks, scores)
    except ValueError as error:
        message = f"{name} takes arrays of scores with these ranks for one example: {ranks}."
        raise ValueError(message) from error


def _infer_dtype(scores: PyTree) -> np.dtype:
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(scores)]
    if not dtypes or any(map(is_complex, dtypes)):
        raise ValueError(f"scores must be real arrays, got dtypes {list(map(str, dtypes))}.")
    # In 16 bits, a small eps would change no argmax.
    return get_working_dtype(dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))


def _infer_batch_shape(scores: PyTree, ranks: PyTree) -> tuple[int, ...]:
    shapes = set()
    for leaf, rank in zip(jax.tree.leaves(scores), jax.tree.leaves(ranks), strict=True):
        if leaf.ndim < rank:
            raise ValueError(f"scores must have at least {rank} axes, got shape {leaf.shape}.")
        shapes.add(leaf.shape[: leaf.ndim - rank])
    shapes.discard(())  # A part with no batch axes is shared by the batch.
    if len(shapes) > 1:
        raise ValueError(
            f"The parts of scores have different batch shapes, {sorted(shapes)}. "
            "`score_ndim` gives the rank of each part for one example."
        )
    return shapes.pop() if shapes else ()


def read_mask(mask: Array, scores: Array) -> Array:
    sizes = zip(mask.shape, scores.shape, strict=False)
    if mask.ndim > scores.ndim or any(size not in (1, expected) for size, expected in sizes):
        raise ValueError(
            f"`where` has shape {mask.shape}. It must have the shape of the scores, "
            f"{scores.shape}, or of their leading axes. Axes of size 1 broadcast."
        )
    return mask.astype(bool)
