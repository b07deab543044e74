"""The base class of sets whose projection is accepted on a certificate, and may fail."""

import abc
from dataclasses import KW_ONLY
from numbers import Integral, Real

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._kernels.solution import EMPTY, SOLVED, Limits, Solution
from projgrad._kernels.vectors import Vectors
from projgrad.sets._base import AbstractSet, Projection, SetState
from projgrad.sets._binding import Group


def convert_rows_to_state(rows: Array, x: Vectors) -> Array:
    """Reshape `[batch, size]` to `[size, *x.reduced_shape]`, which is sharded like the batch."""
    return rows.T.reshape(-1, *x.reduced_shape)


def convert_state_to_rows(state: Array) -> Array:
    return state.reshape(len(state), -1).T


class IterativeSet(AbstractSet):
    """Implement `solve`, and `init_state` unless the projection keeps nothing."""

    _: KW_ONLY
    max_iterations: int | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        count, tolerance = self.max_iterations, self.tolerance
        if count is not None and not (isinstance(count, Integral) and 0 < count < 2**31):
            raise ValueError(
                f"{self.name}'s max_iterations must be a positive Python integer, got {count!r}."
            )
        if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < 1):
            raise ValueError(
                f"{self.name}'s tolerance must be a Python number between 0 and 1, exclusive, got "
                f"{tolerance!r}."
            )
        self._set_field("max_iterations", count and int(count))
        self._set_field("tolerance", tolerance and float(tolerance))
        super().__post_init__()

    def get_limits(self) -> Limits:
        return Limits(self.max_iterations, self.tolerance)

    @abc.abstractmethod
    def solve(self, x: Vectors, previous: Vectors | None, state: SetState) -> Solution:
        """Project from `state`. In an optimizer step, `previous` holds the parameters."""

    def _solve_masked(
        self, x: Vectors, previous: Vectors | None, state: SetState | None
    ) -> Solution:
        """Solve, with NaN for each failure. A non-finite input is not counted as one."""
        state = (self.init_state(x) or {}) if state is None else lax.stop_gradient(state)
        z, new_state, iteration_count, status = self.solve(x, previous, state)
        status = status.reshape(x.reduced_shape) if status.ndim else status
        is_finite = jnp.isfinite(x.max_abs())

        def select_state(name: str, value: Array) -> Array:
            value = jnp.where(jnp.isfinite(value), lax.stop_gradient(value), 0)
            is_kept = (status == EMPTY) | ~is_finite
            return jnp.where(lax.broadcast_to_rank(is_kept, value.ndim), state[name], value)

        return Solution(
            z.where(status == SOLVED, jnp.nan) if state else z,
            {name: select_state(name, value) for name, value in new_state.items()} or None,
            iteration_count,
            jnp.where(is_finite, status, SOLVED),
        )

    def project_vectors(self, x: Vectors) -> Vectors:
        return self.project_with_status(x)[0]

    def project_with_status(self, x: Vectors) -> tuple[Vectors, Array]:
        solution = self._solve_masked(x, None, None)
        return solution.point, solution.status

    def project_warm(self, x: Vectors, previous: Vectors, state: SetState | None) -> Projection:
        z, state, iteration_count, status = self._solve_masked(x, previous, state)
        return Projection(z, state, iteration_count, status != SOLVED)

    def check_status(self, status: np.ndarray, group: Group) -> None:
        if (status == EMPTY).any():
            raise ValueError(
                f"{self.name} is empty for {group.name}, of shape {group.arrays[0].shape}: its "
                "constraints contradict each other."
            )
        if failure_count := np.count_nonzero(status):
            limit = self.max_iterations or "the default"
            raise ValueError(
                f"{self.name}'s projection did not converge for {failure_count} of {status.size} "
                f"vectors of {group.name} within max_iterations ({limit}). Increase it or "
                "tolerance. The set may also be empty or very thin."
            )
