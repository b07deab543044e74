"""The interface of an oracle."""

from typing import NamedTuple, Protocol, runtime_checkable

from jax import Array

from projgrad._core.pytrees import PyTree


class Solution(NamedTuple):
    """The output that an oracle selected for one example."""

    features: PyTree
    """The derivative of its score with respect to `scores`: an indicator, in their shape."""
    loss: Array
    """Its task loss, a scalar."""


class KnownOptimum(NamedTuple):
    """Targets for `Regret` that include the best structure, which saves one solve per example.

    Examples:
        >>> solver, true_scores = pg.solvers.TopK(2), jnp.array([5.0, 1.0, 4.0])
        >>> targets = pg.oracles.KnownOptimum(true_scores, solver(true_scores))
        >>> oracle, key = pg.oracles.Regret(solver), jax.random.key(0)
        >>> pg.direct_loss([3.0, 2.0, 1.0], targets, oracle, key=key)
        Array(3., dtype=float32)
    """

    true_scores: PyTree
    """The usual targets of `Regret`, in the shape of the scores."""
    solution: PyTree
    """The indicator of the best structure for `true_scores`, in the same shape."""


@runtime_checkable
class Oracle(Protocol):
    """A task loss, and a method that maximizes `score + eps * loss` for one example.

    The caller handles batching, noise, masks and dtypes. Padding has the score `-inf`. Only
    `solve` is required. `pg.protocols` declares the optional members, such as `score_ndim`,
    `default_noise`, `candidate_losses`, `truth`, `check` and `padding_target`.
    `pg.testing.check_oracle` tests an oracle against brute force.

    Examples:
        >>> class AbsoluteError:
        ...     def solve(self, scores, target, eps):
        ...         losses = jnp.abs(jnp.arange(3.0) - target)
        ...         index = jnp.argmax(scores + eps * losses)
        ...         return pg.oracles.Solution(jax.nn.one_hot(index, 3), losses[index])
        >>> pg.direct_loss([0.0, 0.0, 1.0], 0.0, AbsoluteError(), eps=-1.0, noise=pg.noise.Off())
        Array(2., dtype=float32)
    """

    def solve(self, scores: PyTree, target: PyTree, eps: Array) -> Solution:
        """Return the output with the highest `score + eps * loss`, for `eps` of any sign or 0."""
