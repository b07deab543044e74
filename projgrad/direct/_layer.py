"""A solver as a layer of a network."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from projgrad._core.pytrees import PyTree
from projgrad.direct._eps import AdaptiveEps, adapt_eps, check_eps, has_gradient, read_eps
from projgrad.direct._sampling import check_noise, perturb_scores
from projgrad.noise import Noise, Off
from projgrad.solvers import Solver
from projgrad.solvers._base import bind_context
from projgrad.solvers._batch import Batch
from projgrad.solvers._functions import as_solver


def _solve_samples(solver: Solver, context: PyTree, samples: PyTree, shift: PyTree) -> PyTree:
    """Return one example's mean indicator for `samples + shift`. The sample axis is optional."""

    def solve(scores: PyTree) -> PyTree:
        return bind_context(solver, context).best(jax.tree.map(jnp.add, scores, shift))

    if jax.tree.leaves(samples)[0].ndim == jax.tree.leaves(shift)[0].ndim:
        return solve(samples)
    return jax.tree.map(lambda y: y.mean(0), jax.vmap(solve)(samples))


def _solve_fwd(shape: tuple, central: bool, scores: PyTree, inputs: tuple) -> tuple:
    solver, context, samples, _ = inputs
    batch, zeros = Batch(scores, shape), jax.tree.map(jnp.zeros_like, scores)
    y = batch.vmap_examples(_solve_samples, solver)(context, samples, zeros)
    return batch.mask_outputs(y, batch.has_nan(y)), (scores, inputs, y)


def _solve_bwd(shape: tuple, central: bool, residuals: tuple, cotangent: PyTree) -> tuple:
    scores, (solver, context, samples, eps), y = residuals
    batch = Batch(scores, shape)
    cotangent = batch.mask_outputs(cotangent, jnp.zeros(shape, bool))

    def solve_at(eps: Any) -> PyTree:
        shift = jax.tree.map(lambda c: eps * c, cotangent)
        return batch.vmap_examples(_solve_samples, solver)(context, samples, shift)

    def evaluate(eps: Any) -> tuple[PyTree, Array]:
        baseline, step = (solve_at(-eps), 2 * eps) if central else (y, eps)
        gradient = jax.tree.map(lambda a, b: (a - b) / step, solve_at(eps), baseline)
        return gradient, has_gradient(batch, gradient)

    if isinstance(eps, AdaptiveEps):
        gradient = adapt_eps(eps, batch, evaluate)[0]
    else:
        gradient = evaluate(read_eps(eps, batch.dtype))[0]
    return batch.mask_outputs(gradient, batch.has_nan(y, cotangent)), None


_solve = jax.custom_vjp(lambda *args: _solve_fwd(*args)[0], nondiff_argnums=(0, 1))
_solve.defvjp(_solve_fwd, _solve_bwd)


def differentiable_argmax(
    solver: Callable[[Any], Any],
    eps: ArrayLike | AdaptiveEps,
    *,
    central: bool = False,
    noise: Noise | Off | None = None,
) -> Callable[..., PyTree]:
    """Give a solver a gradient, for use as a discrete layer.

    The layer returns `y = solver(scores + noise)`. For a cotangent `c`, its gradient is
    `(solver(scores + noise + eps * c) - y) / eps`, which costs one more solve. With negative eps
    this is blackbox backpropagation without noise, I-MLE with `SumOfGamma`, and the direct
    estimator for discrete VAEs with `Argmax` and `Gumbel`. There is no forward mode.

    Args:
        solver: From `pg.solvers`, or a JAX function of one example.
        eps: `eps * c` must be large enough to change the structure, and a mean over the batch
            shrinks `c`. `AdaptiveEps(-1.0)` finds a sufficient magnitude.
        central: Take the difference between `eps` and `-eps`.
        noise: None means no noise. With `num_samples`, the layer returns the mean of the samples.

    Returns:
        A function `layer(scores, key=None, *, where=None, context=None)`, whose result has the
        shape of `scores`.

    Raises:
        ValueError: If `eps` is 0 or not finite, or `solver` or `noise` has the wrong type.

    Examples:
        >>> layer = pg.differentiable_argmax(pg.solvers.Argmax(), eps=-2.0)
        >>> jax.value_and_grad(lambda scores: layer(scores)[0])(jnp.array([1.0, 0.0]))
        (Array(1., dtype=float32), Array([ 0.5, -0.5], dtype=float32))

    References:
        Vlastelica et al., Differentiation of blackbox combinatorial solvers, 2020.

        Niepert, Minervini and Franceschi, Implicit MLE, 2021.

        Lorberbom et al., Direct optimization through arg max for discrete variational
        auto-encoder, 2019.
    """
    base_solver, noise = as_solver(solver), check_noise(Off() if noise is None else noise)
    check_eps(eps.start if isinstance(eps, AdaptiveEps) else eps)

    def apply_layer(
        scores: PyTree, key: Array | None = None, *, where: PyTree = None, context: PyTree = None
    ) -> PyTree:
        solver = base_solver._specialize(scores)
        batch = Batch.from_scores(scores, where, solver)
        solver.check(batch.scores)
        inputs = solver, batch.read_context(context), perturb_scores(batch, noise, key, 1), eps
        return batch.restore_dtypes(_solve(batch.shape, central, batch.scores, inputs))

    return apply_layer
