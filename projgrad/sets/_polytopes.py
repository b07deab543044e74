"""Sets given by linear inequalities. Their projections are iterative."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core import validation
from projgrad._core.dataclass import dynamic_field
from projgrad._core.dtypes import get_epsilon
from projgrad._core.rounding import clip
from projgrad._core.validation import is_concrete, read_real_array
from projgrad._kernels.linalg import matmul
from projgrad._kernels.polyhedron import get_entry_bounds, project_polyhedron
from projgrad._kernels.solution import Solution
from projgrad._kernels.transport import project_transport
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import SetState
from projgrad.sets._binding import Group
from projgrad.sets._iterative import IterativeSet, convert_rows_to_state, convert_state_to_rows
from projgrad.sets._matrix_base import MatrixSet

_DUAL_NAMES = "row_duals", "column_duals"


class Polyhedron(IterativeSet):
    """The vectors with `G @ x <= h`, and `A @ x == b` if those are given.

    The projection is exact: an active-set method runs in float64, whatever the input's dtype.
    Rows may be redundant and of any scale. `violation` is in the units of `h` and `b`.

    Args:
        G: The inequalities' coefficients, of shape `[inequalities, length]`.
        h: Their right-hand sides, of shape `[inequalities]`.
        A: The equations' coefficients, of shape `[equations, length]`.
        b: Their right-hand sides, of shape `[equations]`.
        axis: The axes of one vector. By default the whole input is one vector.
        per: The other axes, as an alternative to `axis`.
        max_iterations: By default 100, plus 10 for each row and each column.
        tolerance: The relative residual up to which rows that contradict each other, as after
            rounding, count as consistent. By default 64 eps.

    Raises:
        ValueError: If the shapes do not match, or one concrete row has no solution.

    Examples:
        >>> convex = Polyhedron([[-1, 2, -1, 0], [0, -1, 2, -1]], [0, 0])
        >>> print(convex.project(jnp.array([0.0, 3.0, 4.0, 4.0])))
        [0.8 2.1 3.4 4.7]

    References:
        Goldfarb and Idnani 1983; Hintermüller, Ito and Kunisch 2002.
    """

    requires_single_array = may_be_empty = True

    G: Any = dynamic_field()
    h: Any = dynamic_field()
    A: Any = dynamic_field(None)
    b: Any = dynamic_field(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.A is None) != (self.b is None):
            raise ValueError("Polyhedron takes A and b together.")
        for lhs, rhs in [("G", "h"), ("A", "b")][: 1 if self.A is None else 2]:
            rows = read_real_array(getattr(self, lhs), f"Polyhedron's {lhs}", 2)
            bounds = read_real_array(
                getattr(self, rhs), f"Polyhedron's {rhs}", 1, finite=rhs == "b"
            )
            vars(self).update({lhs: rows, rhs: bounds})
            if len(rows) != len(bounds) or rows.shape[1] != self.G.shape[1]:
                raise ValueError(
                    f"Polyhedron's {lhs} and {rhs} have shapes {rows.shape} and {bounds.shape}. "
                    f"They need one row for each value, of {self.G.shape[1]} entries."
                )
            if is_concrete((rows, bounds)):
                excludes_zero = bounds < 0 if rhs == "h" else bounds != 0
                if ((excludes_zero & ~rows.any(1)) | (bounds == -np.inf)).any():
                    raise ValueError(
                        f"Polyhedron is empty: a row of {lhs} and {rhs} is infeasible."
                    )

    def check_input(self, group: Group) -> None:
        self._check_length(self.G.shape[1], group)

    @property
    def row_count(self) -> int:
        # The length of what `get_inequalities` returns.
        return max(len(self.G) + (0 if self.A is None else len(self.A)), 1)

    def get_inequalities(self, x: Vectors) -> tuple[Array, Array, Array]:
        # Returns `rows`, `lower` and `upper`, with at least one row.
        rows, upper = (jnp.asarray(part).astype(x.dtype) for part in (self.G, self.h))
        lower = jnp.full_like(upper, -np.inf)
        if self.A is not None:
            equations, b = (jnp.asarray(part).astype(x.dtype) for part in (self.A, self.b))
            rows = jnp.vstack([rows, equations])
            lower, upper = jnp.append(lower, b), jnp.append(upper, b)
        if len(rows) == 0:
            return jnp.zeros((1, x.length), x.dtype), -jnp.ones(1, x.dtype), jnp.ones(1, x.dtype)
        return rows, lower, upper

    def init_state(self, x: Vectors) -> SetState:
        return {"active_set": jnp.zeros((self.row_count, *x.reduced_shape), x.dtype)}

    def solve(self, x: Vectors, previous: Vectors | None, state: SetState) -> Solution:
        signs, limits = convert_state_to_rows(state["active_set"]), self.get_limits()
        z, signs, *rest = project_polyhedron(x.to_rows(), *self.get_inequalities(x), signs, limits)
        return Solution(x.replace_rows(z), {"active_set": convert_rows_to_state(signs, x)}, *rest)

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        low, high = get_entry_bounds(*self.get_inequalities(z))
        # An interval that may hold no value of the stored dtype is met only to rounding.
        is_wide = high - low >= get_epsilon(z.stored_dtypes[0]) * jnp.minimum(abs(low), abs(high))
        bounds, shape = jnp.where(is_wide, low, -np.inf), z.to_rows().shape
        return (
            z.replace_rows(jnp.broadcast_to(bounds, shape)),
            z.replace_rows(jnp.broadcast_to(jnp.where(is_wide, high, np.inf), shape)),
        )

    def compute_violation(self, x: Vectors) -> Array:
        rows, lower, upper = self.get_inequalities(x)
        products = matmul(x.to_rows(), rows.T)
        return abs(products - clip(products, lower[None], upper[None]))


class _Coupling(MatrixSet, IterativeSet):
    supports_complex = False

    def _get_marginals(self, x: Vectors) -> tuple[Array, Array]:
        """Return the row sums and the column sums."""
        ones = jnp.ones(self._get_matrix_shape(x.leaves[0])[0], x.dtype)
        return ones, ones

    def init_state(self, x: Vectors) -> SetState:
        sizes = zip(_DUAL_NAMES, self._get_matrix_shape(x.leaves[0]), strict=True)
        return {name: jnp.zeros((size, *x.reduced_shape), x.dtype) for name, size in sizes}

    def solve(self, x: Vectors, previous: Vectors | None, state: SetState) -> Solution:
        u, v = (convert_state_to_rows(state[name]) for name in _DUAL_NAMES)
        z, duals, *rest = project_transport(
            self._to_matrices(x), self._get_marginals(x), (u, v), self.get_limits()
        )
        state = dict(zip(_DUAL_NAMES, (convert_rows_to_state(p, x) for p in duals), strict=True))
        return Solution(self._from_matrices(z, x), state, *rest)

    def get_rounding_bounds(self, z: Vectors, previous: Vectors | None = None) -> tuple[Any, Any]:
        return 0.0, np.inf

    def compute_violation(self, x: Vectors) -> Array:
        z, (rows, columns) = self._to_matrices(x), self._get_marginals(x)
        errors = abs(z.sum(2) - rows[None]), abs(z.sum(1) - columns[None]), -z
        return jnp.stack([error.max() for error in errors])


class Birkhoff(_Coupling):
    """The doubly stochastic matrices: `X >= 0`, with rows and columns that sum to 1.

    Args:
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.
        max_iterations: By default 400.
        tolerance: A bound on the error of every entry, relative to the largest row or column sum.
            By default 1e-6, or 1e-11 in float64.

    Examples:
        >>> print(Birkhoff().project(jnp.array([[1.0, 0.0], [0.0, 0.0]])).round(2))
        [[0.75 0.25]
         [0.25 0.75]]

    References:
        Li, Sun and Toh 2020; Mehrotra 1992.
    """

    is_square = True


class Transport(_Coupling):
    """The matrices with `X >= 0`, `X.sum(1) == row_sums` and `X.sum(0) == column_sums`.

    Args:
        row_sums: Non-negative numbers, of shape `[rows]`.
        column_sums: Non-negative numbers with the same total, of shape `[columns]`.
        columns: The column axes. An array with more than two axes outside `per` needs it.
        per: The axes that index independent matrices.
        max_iterations: By default 400.
        tolerance: A bound on the error of every entry, relative to the largest row or column sum.
            By default 1e-6, or 1e-11 in float64.

    Raises:
        ValueError: If concrete sums are negative, or their totals differ.

    Examples:
        >>> print(Transport([1.0, 1.0], [0.5, 1.5]).project(jnp.zeros((2, 2))).round(2))
        [[0.25 0.75]
         [0.25 0.75]]

    References:
        Li, Sun and Toh 2020; Mehrotra 1992.
    """

    row_sums: Any = dynamic_field()
    column_sums: Any = dynamic_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "row_sums", "column_sums":
            self._set_field(name, read_real_array(getattr(self, name), f"Transport's {name}", 1))
            validation.check_non_negative(getattr(self, name), f"Transport's {name}")
        rows, columns = self.row_sums.sum(), self.column_sums.sum()
        if is_concrete((rows, columns)) and not np.isclose(rows, columns, rtol=1e-5, atol=0):
            raise ValueError(f"Transport's rows sum to {rows}, but its columns to {columns}.")

    def check_input(self, group: Group) -> None:
        expected = len(self.row_sums), len(self.column_sums)
        if (shape := self._get_matrix_shape(group.arrays[0])) != expected:
            raise ValueError(f"Transport is for {expected} matrices, but {group.name} has {shape}.")

    def _get_marginals(self, x: Vectors) -> tuple[Array, Array]:
        sums = (jnp.asarray(s).astype(x.dtype) for s in (self.row_sums, self.column_sums))
        rows, columns = map(validation.nan_if_negative, sums)
        # If the totals differed by rounding, the set would be empty.
        ratio = jnp.where(columns.sum() == 0, 1, rows.sum() / columns.sum())
        columns = jnp.where(abs(ratio - 1) <= 2e-5, columns * ratio, jnp.nan)
        return rows, columns
