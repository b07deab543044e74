"""Constrained quadratic problems, with optima from projected gradient descent in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.constraints.training import train

STEP_COUNT, PROBLEM_COUNT, SHAPE = 3000, 4, (8, 5)
NOISE_STDDEV = 0.03


def make_schedule(learning_rate):
    return optax.cosine_decay_schedule(learning_rate, STEP_COUNT)


OPTIMIZERS = {
    "sgd": optax.sgd(make_schedule(1.0)),
    "momentum": optax.sgd(make_schedule(0.1), 0.9),
    "adam": optax.adam(make_schedule(0.03)),
    "rmsprop": optax.rmsprop(make_schedule(0.03)),
    "adagrad": optax.adagrad(make_schedule(0.5)),
    "lion": optax.lion(make_schedule(0.01), weight_decay=0),
    "muon": optax.contrib.muon(make_schedule(0.05)),
}


def sample_problems():
    """Return Hessians with eigenvalues from 1/30 to 1, unconstrained optima and initial points."""
    rng, size = np.random.default_rng(0), np.prod(SHAPE)
    bases = np.linalg.qr(rng.normal(size=(PROBLEM_COUNT, size, size))).Q
    hessians = bases * np.geomspace(1, 1 / 30, size) @ bases.mT
    targets, initial_points = rng.normal(size=(2, PROBLEM_COUNT, *SHAPE))
    scales = np.geomspace(0.5, 3, PROBLEM_COUNT)[:, None, None]
    return hessians, scales * targets, 0.3 * initial_points


def compute_gradient(hessian, target, x):
    return (hessian @ (x - target).ravel()).reshape(SHAPE)


def compute_loss(hessian, target, x):
    return np.vdot(x - target, compute_gradient(hessian, target, x)) / 2


def compute_local_minimum(hessian, target, x, project):
    for _ in range(600):
        x = project(x - compute_gradient(hessian, target, x))
    return compute_loss(hessian, target, x)


def compute_relative_gaps(tx, project):
    """Return the largest remaining fraction of the initial gap, with exact and noisy gradients.

    The results of `tx` are scored unmodified, and must be feasible. `project` is the float64
    reference projection. The reference solver runs from the initial point and from each result,
    since a nonconvex set has local optima.
    """
    hessians, targets, initial_points = sample_problems()
    initial_points = np.stack([project(x) for x in initial_points])
    keys = jax.random.split(jax.random.key(0), STEP_COUNT)

    def optimize(hessian, target, initial_point, noise_stddev):
        def gradient_fn(x, step):
            noise = noise_stddev * jax.random.normal(keys[step], SHAPE, x.dtype)
            return compute_gradient(hessian, target, x) + noise

        return train(tx, initial_point, gradient_fn, STEP_COUNT)

    optimize_all = jax.jit(jax.vmap(optimize, (0, 0, 0, None)))
    exact_results, noisy_results = (
        np.float64(optimize_all(hessians, targets, initial_points, jnp.asarray(stddev)))
        for stddev in (0.0, NOISE_STDDEV)
    )
    gaps = []
    problems = zip(hessians, targets, initial_points, exact_results, noisy_results, strict=True)
    for hessian, target, *points in problems:
        np.testing.assert_allclose(points, [project(x) for x in points], rtol=0, atol=1e-6)
        minimum = np.min([compute_local_minimum(hessian, target, x, project) for x in points])
        initial_gap, *final_gaps = (compute_loss(hessian, target, x) - minimum for x in points)
        gaps.append(np.abs(final_gaps) / initial_gap)
    return np.max(gaps, axis=0)
