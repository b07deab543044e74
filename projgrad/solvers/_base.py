"""The base class of the solvers, and the array functions that they share."""

import abc
from numbers import Integral
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from projgrad._core.dataclass import PyTreeDataclass
from projgrad._core.pytrees import PyTree
from projgrad._core.validation import is_concrete
from projgrad.protocols import SupportsContext
from projgrad.solvers._batch import Batch


class Solver(PyTreeDataclass, abc.ABC):
    """The base class of the solvers. Wrap a function of your own in `Custom` or `External`.

    Calling a solver, `solver(scores, where=None, context=None)`, returns the indicator `y` of the
    structure that maximizes `sum(scores * y)`, in the shape of `scores`. Leading axes are batch
    axes. `context` is per-example data, for the solvers that take it.
    An entry is never selected if its score is `-inf` or `where` is false for it. An example
    with a NaN score, or with no feasible structure, gives NaN.
    """

    one_per_row: ClassVar[bool] = False
    """Whether a structure selects at most one entry in each row of the first part of the scores."""
    score_ndim: ClassVar[Any] = 1
    """The rank of one example's scores, or a tree of ranks if the scores are a tree."""
    clips_scores: ClassVar[bool] = False
    """Whether a positive score counts as 0."""

    def __call__(self, scores: PyTree, *, where: PyTree = None, context: PyTree = None) -> PyTree:
        solver = self._specialize(scores)
        batch = Batch.from_scores(scores, where, solver)
        solver.check(batch.scores)
        solve = batch.vmap_examples(lambda s, x, context: bind_context(s, context).best(x), solver)
        indicator = solve(batch.solver_scores, batch.read_context(context))
        return batch.restore_dtypes(batch.mask_outputs(indicator, batch.has_nan(indicator)))

    def _specialize(self, scores: PyTree) -> Self:
        """Return the solver for the layout of `scores`, if it accepts several."""
        return self

    @abc.abstractmethod
    def best(self, scores: PyTree) -> PyTree:
        """Solve one example, in the dtype of `scores`. It must terminate even on NaN."""

    def check(self, scores: PyTree) -> None:
        """Raise `ValueError` if a batch of `scores` has the wrong shape."""
        name = type(self).__name__
        if not isinstance(scores, Array):
            raise ValueError(f"{name} takes one array of scores, got a {type(scores).__name__}.")
        if 0 in scores.shape[scores.ndim - self.score_ndim :]:
            raise ValueError(f"{name}: an example must be non-empty, got {scores.shape=}.")

    def share_mask(self, where: Array, batch_ndim: int) -> PyTree:
        """Return the mask of each part of the scores, given one mask `where` for all parts."""
        return where

    def _check_length(self, scores: PyTree, length: int, items: str) -> None:
        Solver.check(self, scores)
        if scores.shape[-1] != length:
            raise ValueError(
                f"{type(self).__name__} needs a score for each of its {length} {items}, "
                f"got {scores.shape=}."
            )


def bind_context(owner: Any, context: PyTree) -> Any:
    """Return the solver or oracle `owner` for one example's `context`, which may be None."""
    if context is None:
        return owner
    if not isinstance(owner, SupportsContext):
        raise ValueError(
            f"{type(owner).__name__} takes no context=. Knapsack, GridPath, Custom and External "
            "do, and so does an object with a method with_context."
        )
    return owner.with_context(context)


def read_count(value: Any, name: str, minimum: int) -> int:
    if not (is_concrete(value) and isinstance(np.asarray(value)[()], Integral)) or value < minimum:
        raise ValueError(f"{name} must be a concrete integer, {minimum} or more, got {value!r}.")
    return int(value)


def scale_for_sum(scores: Array, term_count: int) -> Array:
    """Scale `scores` by a power of two, so that no sum of `term_count` of them overflows."""
    return jnp.minimum(scores, jnp.finfo(scores.dtype).max) * 0.5 ** (term_count.bit_length() + 1)


def is_selectable(scores: Array) -> Array:
    return scores != -jnp.inf
