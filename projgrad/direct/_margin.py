"""The structured perceptron and hinge losses, which compare an output with the true one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from projgrad._core.pytrees import PyTree
from projgrad.direct._task import Task, solve_example
from projgrad.oracles import Oracle
from projgrad.oracles._linear import LinearOracle
from projgrad.protocols import SupportsTruth
from projgrad.solvers._batch import sum_examples


def _solve_margin(oracle: Any, scores: PyTree, target: PyTree, weight: Any) -> tuple:
    """Return `max(score + weight * loss)` minus the true output's score, and its gradient."""
    if isinstance(oracle, LinearOracle):
        problems = [(scores, weight)]
        (y,), truth, is_invalid = oracle._solve_stacked(scores, target, problems, needs_truth=True)
        loss = oracle._compute_loss(y, truth, scores, target)
    else:
        y, loss = solve_example(oracle, scores, target, weight)
        truth, is_invalid = oracle.truth(scores, target), jnp.asarray(False)
    gradient = jax.tree.map(lambda y, true_y: y - true_y.astype(y.dtype), y, truth)
    margin = sum_examples(jax.tree.map(lambda g, s: g * jnp.where(g == 0, 0, s), gradient, scores))
    # An invalid label's NaN survives a weight of 0.
    return margin + weight * loss, gradient, is_invalid


def _compute_margin_loss(task: Task, weight: int) -> Array:
    if not isinstance(task.oracle, SupportsTruth):
        raise ValueError(
            f"{type(task.oracle).__name__} needs a method truth(scores, target) for this loss, "
            "which returns the features of the true output."
        )
    shared = (task.batch.dtype.type(weight),)
    loss, gradient, is_invalid = task.vmap_examples(_solve_margin, shared=shared)
    return task.attach_gradient(task.reject_invalid_solver(loss, is_invalid), gradient)


def perceptron_loss(
    scores: PyTree, targets: PyTree, oracle: Oracle, *, where: PyTree = None, context: PyTree = None
) -> Array:
    """Compute the structured perceptron loss, `max(score) - score(true output)`.

    If the true output is not selectable, the selectable one with the lowest loss replaces it.

    Args:
        scores: `[..., *example_shape]`, as in `direct_loss`.
        targets: The oracle's data for each example.
        oracle: An oracle with a `truth` method. All built-in oracles have one.
        where: True for valid entries.
        context: Per-example data for the solver.

    Returns:
        The loss of each example, in the batch shape.

    Raises:
        ValueError: If `oracle` has no `truth`, or rejects `targets`.

    Examples:
        >>> pg.perceptron_loss([2.0, 0.5], 1, pg.oracles.Multiclass())
        Array(1.5, dtype=float32)

    References:
        Collins, Discriminative training methods for hidden Markov models, 2002.
    """
    return _compute_margin_loss(Task.from_inputs(scores, targets, oracle, where, context), 0)


def structured_hinge_loss(
    scores: PyTree, targets: PyTree, oracle: Oracle, *, where: PyTree = None, context: PyTree = None
) -> Array:
    """Compute the structured hinge loss, `max(score + loss) - score(true output)`.

    It is the structural SVM's convex upper bound on the task loss. With `Regret` and doubled
    scores it is SPO+.

    Args:
        scores: `[..., *example_shape]`, as in `direct_loss`.
        targets: The oracle's data for each example.
        oracle: An oracle with a `truth` method. All built-in oracles have one.
        where: True for valid entries.
        context: Per-example data for the solver.

    Returns:
        The loss of each example, in the batch shape.

    Raises:
        ValueError: If `oracle` has no `truth`, or rejects `targets`.

    Examples:
        >>> pg.structured_hinge_loss([0.25, 0.5], 1, pg.oracles.Multiclass())
        Array(0.75, dtype=float32)

    References:
        Tsochantaridis, Joachims, Hofmann and Altun, Large margin methods for structured and
        interdependent output variables, 2005.
    """
    return _compute_margin_loss(Task.from_inputs(scores, targets, oracle, where, context), 1)
