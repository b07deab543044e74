"""Reading targets. An invalid one raises if it is concrete, and sets a flag if it is traced."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.pytrees import PyTree, as_arrays
from projgrad._core.validation import is_concrete
from projgrad.oracles._protocol import KnownOptimum
from projgrad.protocols import HasPaddingTarget, SupportsCheck
from projgrad.solvers._batch import Batch, expand_like


def read_targets(batch: Batch, targets: PyTree, oracle: Any) -> PyTree:
    """Return `targets` as validated arrays with no derivative, and a valid value as padding."""
    fill_value = oracle.padding_target if isinstance(oracle, HasPaddingTarget) else 0
    batch_ndim = len(batch.shape)

    def broadcast_shared(target: Array, original: Array, scores: Array) -> Array:
        return jnp.broadcast_to(target, scores.shape) if target.shape == original.shape else target

    def fill_padding(target: Array, scores: Array, mask: Array) -> Array:
        if target.shape[:batch_ndim] != batch.shape:
            return target  # This raises below.
        is_aligned = target.shape == scores.shape[: target.ndim]
        is_valid = mask.any(tuple(range(target.ndim if is_aligned else batch_ndim, mask.ndim)))
        return jnp.where(expand_like(is_valid, target), target, jnp.array(fill_value, target.dtype))

    def read_tree(targets: PyTree) -> PyTree:
        has_parts = isinstance(batch.scores, tuple) and isinstance(targets, tuple)
        targets = tuple(map(as_arrays, targets)) if has_parts else as_arrays(targets)
        parts = batch.scores, batch.masks
        if operator.eq(jax.tree.structure(targets), jax.tree.structure(batch.scores)):
            targets = jax.tree.map(broadcast_shared, targets, batch.inputs, batch.scores)
        elif batch.masks is not None:  # The mask of the first part applies to every target.
            parts = tuple(jax.tree.broadcast(jax.tree.leaves(x)[0], targets) for x in parts)
        return targets if batch.masks is None else jax.tree.map(fill_padding, targets, *parts)

    # Concrete targets must stay concrete under `jit`, for the oracle to validate them.
    with jax.ensure_compile_time_eval():
        has_optimum = isinstance(targets, KnownOptimum)
        targets = KnownOptimum(*map(read_tree, targets)) if has_optimum else read_tree(targets)
    if isinstance(oracle, SupportsCheck):
        oracle.check(batch.scores, targets)
    for shape in map(jnp.shape, jax.tree.leaves(targets)):
        if shape[:batch_ndim] != batch.shape:
            raise ValueError(f"targets must start with the batch shape {batch.shape}, got {shape}.")
    return jax.lax.stop_gradient(targets)


def check_shapes(name: str, scores: Any, targets: Any, per_score: bool, description: str) -> None:
    """Require one array of scores, and a target for each score or for each row of scores."""
    if not (isinstance(scores, Array) and isinstance(targets, Array)):
        raise ValueError(f"{name} takes one array of scores and one array of targets.")
    if scores.shape[-1] == 0:
        raise ValueError(f"{name} needs at least one candidate, got {scores.shape=}.")
    if targets.shape != (shape := scores.shape if per_score else scores.shape[:-1]):
        raise ValueError(
            f"{name} needs targets of shape {shape} ({description}) for scores of shape "
            f"{scores.shape}, got {targets.shape}."
        )


def _check_labels(labels: Array, valid_values: Any, rule: str) -> None:
    values = np.asarray(labels if is_concrete(labels) else (), np.float64)
    if (invalid := values[~np.isin(values, valid_values)]).size:
        raise ValueError(f"Label {invalid[0]:g} is out of range: {rule}. Use `where` for padding.")


def check_class_labels(labels: Array, class_count: int) -> None:
    _check_labels(labels, np.arange(class_count), f"labels are integers in [0, {class_count})")


def check_binary_labels(labels: Any, rule: str = "binary labels are bool, 0/1 or -1/+1") -> None:
    _check_labels(labels, (-1, 0, 1), rule)
    values = np.asarray(labels if is_concrete(labels) else (), np.float64)
    if ((values == 0).any(-1) & (values == -1).any(-1)).any():
        raise ValueError(f"A list has labels of both 0 and -1: {rule}. Use `where` for padding.")


def read_class_labels(labels: Array, class_count: int) -> tuple[Array, Array]:
    """Return `labels` as integers, and whether each is in range."""
    index = labels.astype(jnp.int32)
    return index, (index >= 0) & (index < class_count) & (index.astype(labels.dtype) == labels)


def read_binary_labels(labels: Array, mask: Array) -> tuple[Array, Array]:
    """Return which entries in `mask` are positive, and whether all their labels are in range."""
    labels = jnp.where(mask, labels.astype(jnp.float32), 1)
    negative_label = jnp.where(labels.min() < 0, -1, 0.0)
    return mask & (labels > 0), ((labels == 1) | (labels == negative_label)).all()
