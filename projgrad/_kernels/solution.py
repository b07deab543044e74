"""The result of an iterative projection."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

SOLVED, UNCONVERGED, EMPTY = 0, 1, 2


class Limits(NamedTuple):
    """A set's options. None selects the default of the method."""

    max_iterations: int | None
    tolerance: float | None


class Solution(NamedTuple):
    """A batch of projections. A `point` means nothing unless its `status` is `SOLVED`."""

    point: Any
    state: Any
    """What starts the projection of a nearby input. Zeros mean a cold start."""
    iteration_count: Array
    status: Array


def encode_status(is_solved: Array, is_empty: Array | bool = False) -> Array:
    return jnp.where(is_solved, SOLVED, jnp.where(is_empty, EMPTY, UNCONVERGED)).astype(jnp.int32)
