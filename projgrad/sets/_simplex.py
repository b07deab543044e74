"""The simplex."""

from dataclasses import KW_ONLY
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.pytrees import PyTree
from projgrad._core.rounding import UP
from projgrad._core.validation import is_concrete
from projgrad._kernels.box_section import Section
from projgrad._kernels.norm import compute_norm
from projgrad._kernels.threshold import project_simplex
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet, Projection, SetState
from projgrad.sets._binding import Group
from projgrad.sets._fields import per_entry, per_vector


class Simplex(AbstractSet):
    """The vectors with `x >= floor` and `sum(x) == total`.

    The projection is `max(x - t, floor)` for one threshold `t`, so by default it has exact zeros.
    An entry of `-inf` gets the floor.

    Args:
        total: A non-negative number, or an array with one for each vector.
        floor: The least value of an entry: a non-negative number, an array that broadcasts to each
            leaf, or a tree. Set it if the loss takes the logarithm of the entries.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `total` is negative or infinite, or the floors exceed it.

    Examples:
        >>> Simplex().project(jnp.array([1.0, 0.5, -1.0]))
        Array([0.75, 0.25, 0.  ], dtype=float32)

    References:
        Michelot 1986.
    """

    total: ArrayLike = per_vector(1.0, non_negative=True, finite=True)
    _: KW_ONLY
    floor: PyTree = per_entry(0, rounding=UP, non_negative=True, finite=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.floor, int | float) and self.floor == 0:
            self._set_field("floor", None)  # It needs no arithmetic.

    def check_input(self, group: Group) -> None:
        self._check_not_empty(self.total, group)
        if self.floor is not None and is_concrete(self):
            floors = group.get_field_values("floor", self.floor)
            pairs = zip(floors, group.arrays, strict=True)
            mass = sum(np.broadcast_to(np.float64(f), x.shape).sum(group.axes) for f, x in pairs)
            if np.any(np.ravel(mass) > np.ravel(self.total) * (1 + 1e-6)):
                raise ValueError(
                    f"{self!r} is empty for {group.name}: its floors exceed the total."
                )

    def project_vectors(self, x: Vectors) -> Vectors:
        return self._project(x, None)

    def project_warm(self, x: Vectors, previous: Vectors, state: SetState | None) -> Projection:
        return Projection(self._project(x, previous))

    def _project(self, x: Vectors, previous: Vectors | None) -> Vectors:
        if self.floor is None:
            return project_simplex(x, jnp.asarray(self.total), previous)
        floor = x.map(lambda v, f: jnp.broadcast_to(f, v.shape), self.floor)
        mass = floor.sum()
        total = jnp.where(
            mass <= self.total * (1 + 16 * x.eps), jnp.maximum(self.total - mass, 0), jnp.nan
        )
        return project_simplex(x - floor, total, previous and previous - floor) + floor

    def get_section(self) -> Section:
        return Section(self._lower, np.inf, 1.0, self.total)

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        return self._lower, np.inf

    def get_neutral_value(self) -> float:
        return -np.inf

    def exclude_frozen_leaves(self, x: Vectors, is_frozen: Vectors) -> tuple[Self, Vectors]:
        mass = compute_norm(x.where(is_frozen, 0), 1).value
        is_above_floor = ((x - self._lower) * -1).where(is_frozen, 0).max() <= 0
        is_feasible = (mass <= self.total * (1 + x.tolerance)) & is_above_floor
        is_frozen = is_frozen.map(jnp.logical_and, is_feasible)
        total = jnp.maximum(self.total - jnp.where(is_feasible, mass, 0), 0)
        floor = self.floor and self.floor.where(is_frozen.map(jnp.logical_not), 0)
        return self._replace(total=total, floor=floor), is_frozen

    def compute_violation(self, x: Vectors) -> Array:
        mass = compute_norm(x.map(jnp.maximum, 0), 1).value + x.map(jnp.minimum, 0).sum()
        return jnp.maximum(jnp.abs(mass - self.total), ((x - self._lower) * -1).max())

    @property
    def _lower(self) -> Any:
        return 0.0 if self.floor is None else self.floor
