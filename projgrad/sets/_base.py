"""The base class of sets, and the protocols that only some sets implement."""

import abc
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self, dataclass_transform, runtime_checkable

import numpy as np
from jax import Array

from projgrad._core.dataclass import PyTreeDataclass
from projgrad._core.pytrees import FlatTree, PyTree, is_number_list
from projgrad._core.validation import is_concrete
from projgrad._kernels.box_section import Section
from projgrad._kernels.vectors import Vectors
from projgrad.sets._binding import Group, bind_group, compute_max_violation, project_groups
from projgrad.sets._fields import Axes, read_axes

_AXIS_FIELDS = "axis", "per", "columns", "group_axis", "input_shape"


type SetState = dict[str, Array]
"""What a set keeps between optimizer steps, such as dual variables. The shapes are fixed."""


class Projection(NamedTuple):
    """The result of a projection in an optimizer step. Flags are scalars or one for each vector."""

    point: Vectors
    state: SetState | None = None
    iteration_count: Array | None = None
    """An int32 scalar, for an iterative projection."""
    has_failed: Array | None = None
    """For an iterative projection, which finite vectors have no certified `point`. They keep
    their previous values."""
    is_active: Array | None = None
    """Which vectors the projection changed, if that is known without another pass."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AbstractSet(PyTreeDataclass, abc.ABC):
    """The base class of the built-in sets and of your own. Implement `project_vectors`.

    A subclass is a frozen dataclass and a pytree, with no decorator. It gets `axis=`, `per=`,
    trees, every floating-point dtype, `project` and `violation`. Declare a numeric field with
    `per_vector` or `per_entry`, so that it may be traced. Other fields are static.

    Args:
        axis: The axes of one vector, as in `jnp.sum`. By default the whole input is one vector.
        per: The other axes: there is one constraint for each index along them.

    Attributes:
        is_convex: Set it to false for a set that is not convex.
        supports_complex: Set it to true if `project_vectors` accepts complex numbers.

    Raises:
        ValueError: If both `axis` and `per` are given, or a concrete field is invalid.

    Examples:
        >>> class FixedMean(pg.sets.AbstractSet):
        ...     mean: float = pg.sets.per_vector(0.0)
        ...
        ...     def project_vectors(self, x):
        ...         return x + (self.mean - x.sum() / x.length)
        >>> print(FixedMean(1.0, axis=1).project(jnp.array([[1.0, 3.0], [0.0, 0.0]])))
        [[0. 2.]
         [1. 1.]]
    """

    is_convex: ClassVar[bool] = True
    supports_complex: ClassVar[bool] = False
    requires_single_array: ClassVar[bool] = False
    is_separable: ClassVar[bool] = False  # Whether each entry is constrained independently.
    is_exact: ClassVar[bool] = False  # Whether a stored point is exactly its own projection.
    has_control_flow: ClassVar[bool] = True  # Whether the projection has a loop or a branch.
    may_be_empty: ClassVar[bool] = False  # Whether only a projection shows that it is empty.
    is_penalty: ClassVar[bool] = False  # Whether it is the domain of a penalty.
    is_jittable: ClassVar[bool] = True  # Whether the set can be an argument of `jax.jit`.

    axis: Axes = None
    per: Axes = None
    _sequence_fields: tuple = dataclasses.field(default=(), init=False, repr=False)

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)
        super().__init_subclass__()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, label = getattr(self, field.name), f"{self.name}'s {field.name}"
            if "numeric" in field.metadata:
                if is_number_list(value):
                    self._set_field(
                        "_sequence_fields", (*self._sequence_fields, (field.name, type(value)))
                    )
                self._set_field(field.name, field.metadata["numeric"].read(value, label))
            elif field.name in _AXIS_FIELDS:
                self._set_field(field.name, read_axes(value, label))
            elif not field.metadata and not (isinstance(value, Hashable) and is_concrete(value)):
                raise ValueError(f"{label} holds an array: declare it by per_vector or per_entry.")
        if self.axis is not None and self.per is not None:
            raise ValueError(f"{self!r} takes axis or per, not both.")

    @property
    def name(self) -> str:
        return type(self).__name__

    def project(self, x: PyTree) -> PyTree:
        """Return the point of the set that is nearest to `x` in the Euclidean norm.

        Args:
            x: A floating-point array, or a pytree of them, which is one vector.

        Returns:
            The projection, with the structure, shapes and dtypes of `x`.

        Raises:
            ValueError: If the set has no point with the shape and dtype of `x`, or if an
                iterative projection of a concrete `x` fails. That of a traced `x` is NaN.
        """
        tree = FlatTree.from_tree(x)
        return project_groups(tree, self.bind(tree, range(len(tree.leaves))))

    def violation(self, x: PyTree) -> Array:
        """Return the largest violation of the constraint by `x`.

        Args:
            x: As in `project`.

        Returns:
            A scalar: 0 inside the set, and NaN if `x` has a NaN.
        """
        tree = FlatTree.from_tree(x)
        return compute_max_violation(self.bind(tree, range(len(tree.leaves))))

    @abc.abstractmethod
    def project_vectors(self, x: Vectors) -> Vectors:
        """Return the projection of each vector in `x`, whose dtype is float32 or wider."""

    def compute_violation(self, x: Vectors) -> Array:
        """Return the violations. By default, the largest change of an entry under projection."""
        return abs(x - self.project_vectors(x)).max()

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        """Return elementwise bounds within which rounding the projection `z` keeps it feasible.

        The bounds may be in either order. In an optimizer step, `previous` holds the parameters.
        """
        return -np.inf, np.inf

    def init_state(self, x: Vectors) -> SetState | None:
        # Returns the state for the first call of `project_warm` on vectors shaped like `x`.
        return None

    def project_warm(self, x: Vectors, previous: Vectors, state: SetState | None) -> Projection:
        # Projects in an optimizer step, where the parameters `previous` are near the result.
        return Projection(self.project_vectors(x))

    def project_with_status(self, x: Vectors) -> tuple[Vectors, Array | None]:
        # Also returns a status for each vector, if the projection can fail.
        return self.project_vectors(x), None

    def check_status(self, status: np.ndarray, group: Group) -> None:
        # Raises `ValueError` for a concrete status that is a failure.
        return None

    def check_input(self, group: Group) -> None:
        """Raise `ValueError` if the set has no point with the shapes of `group.arrays`."""

    def bind(self, tree: FlatTree, indices: Sequence[int]) -> list[Group]:
        return bind_group(self, tree, indices)

    def get_vector_axes(self, ndim: int, leaf_name: str) -> tuple[int, ...] | None:
        if self.per is not None:
            per = self._resolve_axes("per", ndim, leaf_name)
            return tuple(axis for axis in range(ndim) if axis not in per)
        return None if self.axis is None else self._resolve_axes("axis", ndim, leaf_name)

    def _resolve_axes(self, field: str, ndim: int, leaf_name: str = "") -> tuple[int, ...]:
        """Return the non-negative, sorted axes that `field` names in a leaf of rank `ndim`."""
        value = getattr(self, field)
        axes = () if value is None else (value,) if isinstance(value, int) else value
        label = f"{self.name}'s {field}={value}"
        if not all(-ndim <= axis < ndim for axis in axes):
            raise ValueError(f"{label} is out of range for {leaf_name}, which has {ndim} axes.")
        resolved = {axis % ndim for axis in axes}
        if len(resolved) < len(axes):
            raise ValueError(f"{label} names an axis of {leaf_name} twice.")
        return tuple(sorted(resolved))

    def _check_not_empty(self, total: Any, group: Group) -> None:
        """Raise if vectors with no entries must reach a non-zero `total`."""
        shape = group.arrays[0].shape
        batch_shape = [n for axis, n in enumerate(shape) if group.axes and axis not in group.axes]
        is_empty = group.vector_length == 0 and 0 not in batch_shape
        if is_empty and (not is_concrete(total) or np.any(total)):
            raise ValueError(f"{self!r} has no point of shape {shape}, the shape of {group.name}.")

    def _check_length(self, length: int, group: Group) -> None:
        if group.vector_length != length:
            raise ValueError(
                f"{self.name} is for vectors of {length} entries, but those of {group.name} have "
                f"{group.vector_length}."
            )


class AxisFreeSet(AbstractSet):
    """A set for which `axis` and `per` have no meaning."""

    axis: ClassVar[None] = None  # type: ignore[misc]
    per: ClassVar[None] = None  # type: ignore[misc]


@runtime_checkable
class SupportsFrozenLeaves(Protocol):
    """A set that can leave some leaves of a joint vector unchanged."""

    def get_neutral_value(self) -> Any:
        """Return the value of an entry that has no effect on the projection of the others."""

    def exclude_frozen_leaves(self, x: Vectors, is_frozen: Vectors) -> tuple[Self, Vectors]:
        """Return the set for the other leaves, and which leaves were excluded.

        No leaf is excluded if the frozen ones are infeasible on their own.
        """


@runtime_checkable
class SupportsTangent(Protocol):
    """A manifold whose tangent projection has a closed form."""

    def project_tangent(self, x: Vectors, direction: Vectors) -> Vectors:
        """Return the projection of `direction` onto the tangent space at the feasible `x`."""


@runtime_checkable
class SupportsRadialNormal(Protocol):
    """A set whose boundary lies on a sphere, so that the offset from its center is a normal."""

    def get_radial_normal(self, x: Vectors) -> tuple[Vectors, Any]:
        """Return `x` minus the center, and the radius of the sphere."""


@runtime_checkable
class SupportsSection(Protocol):
    """A set that is the intersection of a box and a hyperplane."""

    def get_section(self) -> Section:
        """Return the bounds, the weights and the total."""
