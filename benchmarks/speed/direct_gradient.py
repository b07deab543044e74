"""The direct gradient of 256x100 scores against `optax.perturbations` with 64 samples."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import softmax

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_least
from benchmarks.harness.timing import compare_with_peer, time_interleaved

COLUMNS = {
    "Estimator": "{estimator}",
    "Time": "{seconds:duration}",
    "Speedup": "{speedup:ratio}",
    "Variance": "{variance:.3g}",
    "Bias": "{bias:.1%}",
    "Gain in time x variance": "{efficiency_ratio:ratio}|exact",
    "Compile (s)": "{compile_seconds:.2f}",
}

SHAPE, SAMPLE_COUNT, TRIAL_COUNT = (256, 100), 64, 30


def _make_direct_estimator(eps: float, **options: object) -> Callable:
    def loss_fn(scores: Array, losses: Array, key: Array) -> Array:
        return pg.direct_loss(
            scores, losses, pg.oracles.Enumerated(), eps, key=key, **options
        ).sum()

    return jax.grad(loss_fn)


def _estimate_by_perturbation(scores: Array, losses: Array, key: Array) -> Array:
    def estimate_example(scores: Array, losses: Array, key: Array) -> Array:
        perturbed_fn = optax.perturbations.make_perturbed_fun(
            lambda s: losses[s.argmax()], SAMPLE_COUNT, 1.0
        )
        return jax.grad(perturbed_fn, 1)(key, scores)

    return jax.vmap(estimate_example)(scores, losses, jax.random.split(key, len(scores)))


def _compute_expected_gradient(
    scores: np.ndarray, losses: np.ndarray, min_eps: float, max_eps: float
) -> np.ndarray:
    """Return the float64 expectation of the finite difference over `[min_eps, max_eps]`."""
    upper, lower = (softmax(scores + eps * losses, axis=-1) for eps in (max_eps, min_eps))
    return (upper - lower) / (max_eps - min_eps)


def generate_rows(config: Config) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    scores, losses = rng.normal(size=SHAPE), rng.uniform(size=SHAPE)
    data = jnp.asarray(scores, jnp.float32), jnp.asarray(losses, jnp.float32)
    keys = jax.random.split(jax.random.key(0), TRIAL_COUNT)
    gumbel = pg.noise.Gumbel(num_samples=SAMPLE_COUNT)
    estimators = {
        "Closed form, eps = 0.001": (_make_direct_estimator(1e-3), (0, 1e-3)),
        "Sampled, eps = -1": (_make_direct_estimator(-1.0, noise=gumbel), (-1, 0)),
        "Sampled, eps = 1, central": (
            _make_direct_estimator(1.0, noise=gumbel, central=True),
            (-1, 1),
        ),
        "Sampled, eps = -0.1": (_make_direct_estimator(-0.1, noise=gumbel), (-0.1, 0)),
    }
    estimators = {"optax.perturbations": (_estimate_by_perturbation, (-1e-5, 1e-5))} | {
        name: case for name, case in estimators.items() if config.is_selected(name)
    }
    true_gradient = _compute_expected_gradient(scores, losses, -1e-5, 1e-5)
    timings = time_interleaved(
        *((estimator, (*data, keys[0])) for estimator, _ in estimators.values())
    )
    costs = []
    for (name, (estimator, eps_range)), timing in zip(estimators.items(), timings, strict=True):
        estimates = np.float64([jax.jit(estimator)(*data, key) for key in keys])
        variance = estimates.var(0, ddof=1).sum()
        expected = _compute_expected_gradient(scores, losses, *eps_range)
        squared_error = ((estimates.mean(0) - expected) ** 2).sum()
        if not squared_error <= 1.2 * variance / TRIAL_COUNT + 1e-10:
            raise AssertionError(f"{name} is biased: {squared_error=}, {variance=}.")
        costs.append(timing.seconds * variance)
        is_exact, is_peer = name.startswith("Closed"), timing is timings[0]
        targets = {"speedup": at_least(50)} if is_exact else {"efficiency_ratio": at_least(2)}
        yield {
            "estimator": name,
            **compare_with_peer(timing, timings[0]),
            "variance": variance,
            "bias": np.linalg.norm(expected - true_gradient) / np.linalg.norm(true_gradient),
            "efficiency_ratio": None if is_exact else costs[0] / costs[-1],
            "targets": {} if is_peer else targets,
        }
