"""Sets with few non-zero entries. Among equal entries, the first are kept."""

from dataclasses import KW_ONLY, field
from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from projgrad._core.control_flow import cond, max_over_vmap
from projgrad._core.validation import check_count, is_concrete
from projgrad._kernels.sparse import keep_largest, keep_largest_in_groups
from projgrad._kernels.threshold import project_simplex
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet, AxisFreeSet, Projection, SetState
from projgrad.sets._binding import Group
from projgrad.sets._fields import per_vector


class Sparse(AbstractSet):
    """The vectors with `count_nonzero(x) <= k`. The projection keeps the largest magnitudes.

    Args:
        k: A non-negative integer, or an array with one for each vector. It may be traced, with
            an integer dtype.
        fraction: The fraction of entries to keep, from 0 to 1, as an alternative to `k`. It may be
            traced, as in a pruning schedule. The count is rounded to the nearest integer.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: Unless exactly one of `k` and `fraction` is given, or if `k` is not a count.

    Examples:
        >>> Sparse(2).project(jnp.array([1.0, -3.0, 2.0]))
        Array([ 0., -3.,  2.], dtype=float32)
    """

    is_convex, supports_complex, is_exact = False, True, True

    k: Any = per_vector(None, keep_dtype=True, optional=True)
    _: KW_ONLY
    fraction: Any = per_vector(None, non_negative=True, optional=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.k is None) == (self.fraction is None):
            raise ValueError(f"Sparse takes either k or fraction=, got {self!r}.")
        if self.k is not None:
            check_count(self.k, "Sparse's k", advice=" To keep a fraction, pass fraction=.")
        elif is_concrete(self.fraction) and np.any(np.asarray(self.fraction) > 1):
            raise ValueError(f"Sparse's fraction must be from 0 to 1, got {self.fraction}.")

    def project_vectors(self, x: Vectors) -> Vectors:
        if self.k is not None:
            return keep_largest(x, abs(x), self.k)
        count = jnp.where(self.fraction <= 1, jnp.round(self.fraction * x.length), -1)
        return keep_largest(x, abs(x), count)


class SparseSimplex(AbstractSet):
    """The vectors with `x >= 0`, `sum(x) == total` and `count_nonzero(x) <= k`.

    Args:
        k: A positive integer, or an array with one for each vector. It may be traced.
        total: A non-negative number, or an array with one for each vector.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.

    Raises:
        ValueError: If a concrete `k` is below 1, or `total` is negative or infinite.

    Examples:
        >>> SparseSimplex(2).project(jnp.array([0.5, 0.25, 0.125]))
        Array([0.625, 0.375, 0.   ], dtype=float32)

    References:
        Kyrillidis, Becker, Cevher and Koch 2013.
    """

    is_convex = False

    k: ArrayLike = per_vector(keep_dtype=True)
    total: ArrayLike = per_vector(1.0, non_negative=True, finite=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self.k, "SparseSimplex's k", 1)

    def check_input(self, group: Group) -> None:
        self._check_not_empty(self.total, group)

    def project_vectors(self, x: Vectors) -> Vectors:
        return self._project(x, None)

    def project_warm(self, x: Vectors, previous: Vectors, state: SetState | None) -> Projection:
        return Projection(self._project(x, previous))

    def _project(self, x: Vectors, previous: Vectors | None) -> Vectors:
        # The support is the k largest entries. Projecting onto the simplex first keeps their
        # order, and an entry that it zeroes is zero in the result too.
        k = jnp.asarray(self.k)
        total = jnp.where(k >= 1, self.total, jnp.nan)
        dense = project_simplex(x, total, previous)
        is_too_dense = dense.map(jnp.greater, 0).sum_fused()[0] > k.astype(jnp.int32)

        def sparsify() -> Vectors:
            kept = keep_largest(dense, dense, k)
            sparse = project_simplex(kept.where(kept.map(jnp.not_equal, 0), -np.inf), total)
            return sparse.where(is_too_dense, dense)

        return cond(max_over_vmap(is_too_dense), sparsify, lambda: dense)

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        return 0.0, np.inf


class NMSparse(AxisFreeSet):
    """The arrays with at most `n` non-zeros in each group of `m` consecutive entries.

    Args:
        n: An integer from 0 to `m`. It may be traced, so that pruning can start at a given step.
        m: The group size, which must divide the length of `axis`.
        axis: The axis along which the groups lie. For the inputs of a Flax kernel it is -2.

    Raises:
        ValueError: If `n`, `m` or `axis` is not an integer, or `n` is out of range.

    Examples:
        >>> NMSparse(1, 2, axis=0).project(jnp.array([1.0, -3.0, 2.0, 0.5]))
        Array([ 0., -3.,  2.,  0.], dtype=float32)

    References:
        Mishra et al. 2021.
    """

    is_convex, supports_complex, is_exact, requires_single_array = False, True, True, True
    has_control_flow = False

    n: Any = per_vector(keep_dtype=True)
    m: int  # type: ignore[misc]  # mypy takes per_vector() for a default.
    axis: int = field(kw_only=True)  # type: ignore[misc, assignment]

    def __post_init__(self) -> None:
        are_integers = all(isinstance(v, Integral) for v in (self.m, self.axis))
        if not (are_integers and self.m > 0) or (is_concrete(self.n) and not 0 <= self.n <= self.m):
            raise ValueError(f"{self!r} needs integers, with n from 0 to m and m above 0.")
        super().__post_init__()
        check_count(self.n, "NMSparse's n")

    def get_vector_axes(self, ndim: int, leaf_name: str) -> None:
        return None

    def check_input(self, group: Group) -> None:
        shape = group.arrays[0].shape
        if shape[self._resolve_axes("axis", len(shape), group.name)[0]] % self.m:
            raise ValueError(
                f"{self!r} needs a multiple of m along axis, but {group.name} has shape {shape}."
            )

    def project_vectors(self, x: Vectors) -> Vectors:
        return x.map(keep_largest_in_groups, self.n, self.m, self.axis)
