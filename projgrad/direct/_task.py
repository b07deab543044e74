"""The inputs that every loss shares: scores, targets and context, with their oracle."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from projgrad._core.derivatives import attach_jvp
from projgrad._core.pytrees import PyTree
from projgrad._core.validation import is_concrete
from projgrad.oracles import Oracle, Solution
from projgrad.oracles._linear import LinearOracle
from projgrad.oracles._sets import SetOracle
from projgrad.oracles._targets import read_targets
from projgrad.solvers._base import bind_context
from projgrad.solvers._batch import Batch, expand_like, set_nan, sum_examples


def check_is_oracle(oracle: Any) -> None:
    if isinstance(oracle, type) or not isinstance(oracle, Oracle):
        raise ValueError(
            "An oracle is an object with a `solve` method, such as Multiclass() or "
            f"Hamming(solver), got {oracle!r}."
        )


class Task(NamedTuple):
    """A validated batch. Only `batch.scores` has a derivative."""

    batch: Batch
    oracle: Any
    targets: PyTree
    context: PyTree

    @classmethod
    def from_inputs(
        cls, scores: PyTree, targets: PyTree, oracle: Any, where: PyTree, context: PyTree = None
    ) -> Task:
        check_is_oracle(oracle)
        if isinstance(oracle, LinearOracle):
            oracle = oracle._replace(solver=oracle.solver._specialize(scores))
        elif isinstance(oracle, SetOracle):
            scores, targets, where = oracle._move_axes_last(scores, targets, where)
        batch = Batch.from_scores(scores, where, oracle)
        targets = read_targets(batch, targets, oracle)
        oracle = jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, Array) else x, oracle)
        return cls(batch, oracle, targets, batch.read_context(context))

    def vmap_examples(self, fn: Callable[..., Any], *examples: PyTree, shared: tuple = ()) -> Any:
        """Map `fn(oracle, scores, target, *example, *shared)`, which closes over no array."""

        def call(oracle: Any, shared: tuple, context: PyTree, *example: PyTree) -> Any:
            return fn(bind_context(oracle, context), *example, *shared)

        mapped = self.batch.vmap_examples(call, self.oracle, shared)
        return mapped(self.context, self.batch.solver_scores, self.targets, *examples)

    def attach_gradient(self, loss: Array, gradient: PyTree, scores: PyTree = None) -> Array:
        """Make `gradient` the derivative of `loss` with respect to `scores`, or the batch's scores.

        Both are 0 for padding and NaN for NaN input.
        """
        has_nan = self.batch.has_nan(self.targets, loss)
        loss = set_nan(jnp.where(self.batch.is_valid, loss, 0), has_nan)
        if scores is None:
            gradient = self.batch.mask_outputs(gradient, has_nan)
            return attach_jvp(_compute_loss_tangent, loss, self.batch.scores, gradient)
        # `scores` may depend on other examples, so a NaN derivative must bypass them.
        gradient = jax.tree.map(lambda g: jnp.where(expand_like(has_nan, g), 0, g), gradient)
        gradient = self.batch.mask_outputs(gradient, jnp.zeros_like(has_nan))
        nans = jax.tree.map(lambda g: set_nan(jnp.zeros_like(g), expand_like(has_nan, g)), gradient)
        return attach_jvp(
            _compute_loss_tangent, loss, (scores, self.batch.scores), (gradient, nans)
        )

    def format_prediction(self, features: PyTree) -> PyTree:
        """Return `features` in the axes and dtypes of the original scores."""
        has_nan = self.batch.has_nan(features)
        prediction = self.batch.restore_dtypes(self.batch.mask_outputs(features, has_nan))
        is_transposed = isinstance(self.oracle, SetOracle)
        return self.oracle._restore_axes(prediction) if is_transposed else prediction

    def reject_invalid_solver(self, loss: Array, is_invalid: Array) -> Array:
        """Raise if a concrete `is_invalid` is true for a valid example, and otherwise set NaN."""
        if is_concrete(is_invalid) and np.any(is_invalid):
            raise ValueError(
                "Regret's solver returned a structure that scores less than another one that it "
                "returned. It must maximize sum(scores * y), and return the indicator y, not "
                "indices. For a solver that minimizes costs, negate its input."
            )
        return set_nan(loss, is_invalid)


def _compute_loss_tangent(loss: Array, inputs: tuple, tangents: tuple) -> Array:
    return sum_examples(jax.tree.map(jnp.multiply, inputs[1], tangents[0]), loss.ndim)


def solve_example(oracle: Oracle, scores: PyTree, target: PyTree, eps: Any) -> Solution:
    """Call `oracle.solve`, and validate the shapes of its result."""
    features, loss = oracle.solve(scores, target, eps)
    got, expected = jax.tree.map(jnp.shape, ((features, loss), scores))
    if got != (expected, ()):
        raise ValueError(
            f"{type(oracle).__name__}.solve must return features in the shape of the scores, "
            f"{expected}, and a scalar loss. It returned shapes {got[0]} and {got[1]}."
        )
    return jax.tree.map(lambda x: jnp.asarray(x).astype(eps.dtype), Solution(features, loss))
