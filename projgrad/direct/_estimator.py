"""The direct gradient: the change in the best output when `eps` times the loss is added."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from projgrad._core.pytrees import PyTree
from projgrad._core.validation import is_concrete
from projgrad.direct._auto import compute_auto_eps, get_auto_eps_rule, normalize_scores
from projgrad.direct._eps import AdaptiveEps, adapt_eps, has_gradient, is_auto, read_eps
from projgrad.direct._sampling import check_noise, perturb_scores, read_noise_scale
from projgrad.direct._softmax import compute_expected_difference, compute_zero_one_difference
from projgrad.direct._task import Task, check_is_oracle, solve_example
from projgrad.noise import Gumbel, Noise, Off
from projgrad.oracles import Multiclass, Oracle, Solution
from projgrad.oracles._candidates import CandidateOracle
from projgrad.oracles._linear import LinearOracle
from projgrad.protocols import HasDefaultNoise, SupportsCandidateLosses
from projgrad.solvers._batch import Batch, expand_like, set_nan

_DEFAULT_SAMPLE_COUNT = 4


class Estimate(NamedTuple):
    loss: Array
    """The task loss of each noise-free prediction, with the direct gradient as its derivative."""
    features: PyTree
    """The features of those predictions."""
    is_changed: Array
    """Whether eps changes each example's output."""
    eps: Any
    """One number, or one for each example, in the units of the original scores."""


class _Solves(NamedTuple):
    means: list[PyTree]
    """For each value of eps, the mean features over the samples."""
    prediction: Any = None
    is_solver_invalid: Any = False


def select_noise(oracle: Oracle, noise: Noise | Off | None) -> Noise | Off:
    """Validate `oracle` and `noise`, and replace None with the oracle's default."""
    check_is_oracle(oracle)
    default = oracle.default_noise if isinstance(oracle, HasDefaultNoise) else Gumbel()
    return check_noise(default if noise is None else noise)


def _solve_samples(
    signs: tuple, predicts: bool, oracle: Any, scores: Any, target: Any, samples: Any, eps: Any
) -> _Solves:
    """Solve one example's `samples` at each `sign * eps`, and if `predicts`, `scores` at 0."""
    zero = np.dtype(eps.dtype).type(0)
    problems = [(samples, sign * eps if sign else zero) for sign in signs]
    has_sample_axis = jax.tree.leaves(samples)[0].ndim > jax.tree.leaves(scores)[0].ndim
    if isinstance(oracle, LinearOracle):
        prefix = [(scores, zero)] * predicts
        results, truth, is_invalid = oracle._solve_stacked(
            scores, target, prefix + problems, predicts
        )
        if not predicts:
            return _Solves(results)
        loss = oracle._compute_loss(results[0], truth, scores, target)
        return _Solves(results[1:], Solution(results[0], loss), is_invalid)

    def average_features(samples: PyTree, eps: Any) -> PyTree:
        solve = functools.partial(solve_example, oracle, target=target, eps=eps)
        if not has_sample_axis:
            return solve(samples).features
        return jax.tree.map(lambda y: y.mean(0), jax.vmap(solve)(samples).features)

    prediction = solve_example(oracle, scores, target, zero) if predicts else None
    if signs and has_sample_axis and isinstance(oracle, CandidateOracle):
        steps = [step for _, step in problems]
        return _Solves(oracle._average_solutions(scores, target, samples, steps), prediction)
    return _Solves([average_features(*problem) for problem in problems], prediction)


def _map_with_eps(task: Task, fn: Callable[..., Any], inputs: PyTree, eps: Any) -> Any:
    """Map `fn(oracle, scores, target, inputs, eps)`. A scalar `eps` stays concrete if it is."""
    if np.ndim(eps):
        return task.vmap_examples(fn, inputs, eps)
    return task.vmap_examples(fn, inputs, shared=(eps,))


def _solve_batch(task: Task, samples: PyTree, eps: Any, signs: tuple, predicts: bool) -> _Solves:
    return _map_with_eps(task, functools.partial(_solve_samples, signs, predicts), samples, eps)


def _predict(task: Task) -> _Solves:
    return _solve_batch(task, task.batch.solver_scores, task.batch.dtype.type(0), (), True)


@jax.custom_jvp
def _select_if_differentiated(scores: PyTree, if_differentiated: PyTree, otherwise: PyTree) -> Any:
    """Return one of two equal values, so that the compiler removes the other's computation."""
    return otherwise


@_select_if_differentiated.defjvp
def _select_if_differentiated_jvp(primals: tuple, tangents: tuple) -> tuple:
    return primals[1], tangents[1]


def _estimate_by_sampling(
    task: Task,
    samples: PyTree,
    eps: Any,
    eps_sign: int | None,
    central: bool,
    is_noisy: bool,
    previous_eps: ArrayLike,
) -> tuple:
    """Return the solves, the gradient, whether each example changed, and the selected eps."""
    batch, baseline_signs = task.batch, (0,) if is_noisy and not central else ()
    signs = (1, -1) if central else (1,)

    def compute_gradient(eps: Any, means: list[PyTree]) -> tuple[PyTree, Array]:
        step = jnp.asarray(2 * eps if central else eps)
        gradient = jax.tree.map(lambda a, b: (a - b) / expand_like(step, a), *means[:2])
        return gradient, has_gradient(batch, gradient)

    if isinstance(eps, AdaptiveEps):
        solves = _solve_batch(task, samples, batch.dtype.type(0), baseline_signs, True)
        baseline = [*solves.means, solves.prediction.features]

        def evaluate(eps: Any) -> tuple[PyTree, Array]:
            means = _solve_batch(task, samples, eps, signs, False).means
            return compute_gradient(eps, means + baseline)

        return solves, *adapt_eps(eps, batch, evaluate, previous_eps)

    step = eps
    if eps_sign is not None and not isinstance(task.oracle, LinearOracle):
        # An equivalent problem with a concrete eps, so that a ranking compiles only one method.
        samples = jax.tree.map(lambda x: x / expand_like(jnp.abs(eps), x), samples)
        samples = Batch(samples, batch.shape).solver_scores
        step = batch.dtype.type(eps_sign)
    solves = _solve_batch(task, samples, step, signs + baseline_signs, True)
    gradient, is_changed = compute_gradient(eps, [*solves.means, solves.prediction.features])
    if isinstance(task.oracle, LinearOracle) and not is_concrete(batch.solver_scores):
        # The prediction is one row of a batched solve, all of which it would keep alive.
        pair = (_Solves([], *x[1:]) for x in (solves, _predict(task)))
        solves = lax.stop_gradient(_select_if_differentiated(batch.scores, *pair))
    return solves, gradient, is_changed, eps


def _estimate_exactly(
    task: Task, scores: Array, eps: Any, central: bool, scale: Array, previous_eps: ArrayLike
) -> tuple:
    """Return the results of `_estimate_by_sampling` for Gumbel noise, in closed form."""
    solves = _predict(task)

    def evaluate_example(oracle: Any, original: Array, target: Any, inputs: Any, eps: Any) -> tuple:
        scores, loss, scale = inputs
        if type(oracle) is Multiclass and oracle.cost is None:
            label = target.astype(jnp.int32)
            return compute_zero_one_difference(eps, scale, central, scores, label)
        losses = oracle.candidate_losses(original, target).astype(scores.dtype)
        return compute_expected_difference(eps, scale, central, scores, losses - loss)

    def evaluate(eps: Any) -> tuple[PyTree, Array]:
        inputs = scores, solves.prediction.loss, scale + jnp.zeros_like(solves.prediction.loss)
        return _map_with_eps(task, evaluate_example, inputs, eps)

    if isinstance(eps, AdaptiveEps):
        return solves, *adapt_eps(eps, task.batch, evaluate, previous_eps)
    return solves, *evaluate(eps), eps


def estimate_gradient(
    task: Task, eps: Any, central: bool, noise: Noise | Off, key: Any, previous_eps: ArrayLike = 0.0
) -> Estimate:
    """Compute the task loss and the direct gradient of each example."""
    batch, factor, eps_sign = task.batch, None, None
    if is_auto(eps):
        rule = get_auto_eps_rule(task.oracle)
        task = task if rule.oracle is None else task._replace(oracle=rule.oracle)
        batch, factor = normalize_scores(batch, rule)
        eps, central = compute_auto_eps(task, rule), central or rule.central
        eps_sign = int(np.sign(rule.eps))
    elif not isinstance(eps, AdaptiveEps):
        eps = read_eps(eps, batch.dtype, batch.shape)

    scale = read_noise_scale(noise, batch)
    is_exact = type(noise) is Gumbel and noise.num_samples is None
    if is_exact and isinstance(task.oracle, SupportsCandidateLosses):
        result = _estimate_exactly(task, batch.solver_scores, eps, central, scale, previous_eps)
    else:
        samples = perturb_scores(batch, noise, key, _DEFAULT_SAMPLE_COUNT)
        if isinstance(task.oracle, LinearOracle) and is_concrete(batch.scores):
            # Concrete scores are not being differentiated, so the perturbed solves are unused.
            zeros = jax.tree.map(jnp.zeros_like, batch.scores)
            result = _predict(task), zeros, jnp.zeros(batch.shape, bool), None
        else:
            is_noisy = not isinstance(noise, Off)
            result = _estimate_by_sampling(
                task, samples, eps, eps_sign, central, is_noisy, previous_eps
            )

    (_, (features, loss), is_solver_invalid), gradient, is_changed, eps = result
    loss = task.reject_invalid_solver(set_nan(loss, jnp.isnan(scale)), is_solver_invalid)
    eps = eps if factor is None or eps is None else eps / factor
    loss = task.attach_gradient(loss, gradient, None if factor is None else batch.scores)
    return Estimate(loss, features, is_changed, eps)
