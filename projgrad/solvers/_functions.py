"""Solvers that wrap a user's function."""

import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from projgrad._core.dataclass import dynamic_field
from projgrad._core.pytrees import PyTree, as_arrays, is_number_list
from projgrad.solvers._base import Solver, is_selectable


@dataclass(frozen=True, eq=False, repr=False)
class FunctionSolver(Solver):
    fn: Callable[..., Any]
    _: KW_ONLY
    score_ndim: Any = 1  # type: ignore[misc]  # A class variable in the other solvers.
    _context: Any = dynamic_field(None, hidden=True)

    def __post_init__(self) -> None:
        if isinstance(self.fn, type) or not callable(self.fn):
            raise ValueError(
                "A solver is an instance such as Argmax(), or a function from scores to an "
                f"indicator, got {self.fn!r}."
            )

    def check(self, scores: PyTree) -> None:
        """Accept any tree of arrays: `fn` defines its own input."""

    def with_context(self, context: PyTree) -> Self:
        return self._replace(_context=context)

    def _call_fn(self, scores: PyTree, context: PyTree) -> PyTree:
        result = self.fn(scores) if context is None else self.fn(scores, context)
        got = jax.tree.map(np.shape, result, is_leaf=is_number_list)
        if got != (expected := jax.tree.map(np.shape, scores)):
            raise ValueError(
                f"The solver {getattr(self.fn, '__name__', self.fn)} must return an indicator in "
                f"the shape of one example's scores, {expected}, but returned {got}. If an "
                "example has more axes, set score_ndim."
            )
        return result


class Custom(FunctionSolver):
    """A JAX function as a solver.

    Wherever a solver is expected, a bare function is equivalent to `Custom(fn)`.

    Args:
        fn: Maps one example's scores to the indicator of the highest-scoring structure, in the
            same shape. It must work under `jit` and `vmap`. Padding has the score `-inf`. With
            `context=`, it is called as `fn(scores, context)`.
        score_ndim: The rank of one example's scores, or a tuple of ranks for a tuple of arrays.

    Raises:
        ValueError: If `fn` is not a function, or returns another shape.

    Examples:
        >>> Custom(lambda scores: scores > 0)([[1.0, -1.0]])
        Array([[1., 0.]], dtype=float32)
    """

    def best(self, scores: PyTree) -> PyTree:
        result = as_arrays(self._call_fn(scores, self._context))
        return jax.tree.map(
            lambda y, s: jnp.where(is_selectable(s), y.astype(s.dtype), 0), result, scores
        )


class External(FunctionSolver):
    """A NumPy, SciPy or OR-Tools function as a solver.

    A batch takes one host callback, which calls `fn` once for each distinct problem.

    Args:
        fn: Maps one example's scores to the indicator of the highest-scoring structure, in the
            same shape. It must be deterministic, and must not call JAX. It receives finite
            float64 arrays: `-inf` and padding become a score so low that it is selected only
            if no other structure is feasible, and are then removed from the result. With
            `context=`, it is called as `fn(scores, context)`, with NumPy arrays.
        score_ndim: The rank of one example's scores, or a tuple of ranks for a tuple of arrays.

    Raises:
        jax.errors.JaxRuntimeError: If `fn` raises, or returns another shape.

    Examples:
        >>> from scipy.optimize import linear_sum_assignment
        >>> def solve_matching(scores):
        ...     indicator = np.zeros_like(scores)
        ...     indicator[linear_sum_assignment(scores, maximize=True)] = 1
        ...     return indicator
        >>> External(solve_matching, score_ndim=2)([[1.0, 2.0], [0.0, 5.0]]).argmax(-1)
        Array([0, 1], dtype=int32)
    """

    @jax.jit
    def best(self, scores: PyTree) -> PyTree:
        shapes = jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), scores)
        structure, first_ndim = jax.tree.structure(scores), jax.tree.leaves(scores)[0].ndim

        def solve_batch(*arguments: PyTree) -> PyTree:
            batch, contexts = jax.tree.map(np.asarray, arguments)
            parts, solutions = jax.tree.leaves(batch), {}
            outputs = [np.zeros_like(part) for part in parts]
            for index in np.ndindex(parts[0].shape[: parts[0].ndim - first_ndim]):
                example = [part[index] for part in parts]
                context = jax.tree.map(operator.itemgetter(index), contexts)
                key = tuple(x.tobytes() for x in example + jax.tree.leaves(context))
                if key not in solutions:
                    solutions[key] = solver._solve_example(example, structure, context)
                for output, part in zip(outputs, solutions[key], strict=False):
                    output[index] = part
            return jax.tree.unflatten(structure, outputs)

        solver, inputs = self._replace(_context=None), (scores, self._context)
        return jax.pure_callback(solve_batch, shapes, *inputs, vmap_method="broadcast_all")

    def _solve_example(self, parts: list[np.ndarray], structure: Any, context: Any) -> list:
        """Return the parts of the indicator, or none if the example is padding or has a NaN."""
        parts = [np.minimum(p, np.finfo(p.dtype).max).astype(np.float64) for p in parts]
        masks = [part > -np.inf for part in parts]
        if any(np.isnan(part).any() for part in parts) or not any(map(np.any, masks)):
            return []
        floor = -1 - 2 * sum(np.abs(part[part > -np.inf]).sum() for part in parts)
        scores = jax.tree.unflatten(structure, [np.maximum(part, floor) for part in parts])
        solution = structure.flatten_up_to(self._call_fn(scores, context))
        return [np.where(mask, y, 0) for y, mask in zip(solution, masks, strict=True)]


def as_solver(solver: Any) -> Solver:
    return solver if isinstance(solver, Solver) else Custom(solver)
