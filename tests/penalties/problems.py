"""Penalized least squares problems, with CVXPY's solutions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax

import projgrad as pg

SHAPE, ROW_COUNT, BATCH_SIZE, STEP_COUNT = (8, 6), 256, 32, 4000
OPTIMIZERS = {
    "Adam": lambda decay: optax.adam(lambda step: 0.02 * decay(step)),
    "Lion": lambda decay: optax.lion(lambda step: 0.01 * decay(step), weight_decay=0.0),
    "Momentum SGD": lambda decay: optax.sgd(lambda step: 0.02 * decay(step), momentum=0.9),
}


class Problem(NamedTuple):
    penalty: Any
    make_expression: Callable
    """The penalty in CVXPY."""
    sample_truth: Callable
    compute_terms: Callable = np.abs
    """The terms of the penalty, whose zeros define the support."""


def sample_sparse(rng):
    return rng.normal(size=SHAPE) * (rng.random(SHAPE) < 0.2)


PROBLEMS = {
    "Lasso": Problem(pg.penalties.L1(0.1), lambda x: 0.1 * cp.sum(cp.abs(x)), sample_sparse),
    "Non-negative lasso": Problem(
        pg.penalties.L1(0.1, box=pg.sets.NonNegative()),
        lambda x: 0.1 * cp.sum(x) + cp.transforms.indicator([x >= 0]),
        sample_sparse,
    ),
    "Elastic net": Problem(
        pg.penalties.ElasticNet(0.2),
        lambda x: 0.1 * cp.sum(cp.abs(x)) + 0.05 * cp.sum_squares(x),
        sample_sparse,
    ),
    "Group lasso": Problem(
        pg.penalties.GroupL1(0.3, group_axis=1),
        lambda x: 0.3 * cp.sum(cp.norm(x, axis=1)),
        lambda rng: rng.normal(size=SHAPE) * (np.arange(SHAPE[0]) < 3)[:, None],
        lambda x: np.linalg.norm(x, axis=1),
    ),
    "Matrix completion": Problem(
        pg.penalties.Nuclear(0.8),
        lambda x: 0.8 * cp.normNuc(x),
        lambda rng: rng.normal(size=(SHAPE[0], 2)) @ rng.normal(size=(2, SHAPE[1])),
        lambda x: np.linalg.svdvals(x).round(4),
    ),
    "Fused lasso": Problem(
        pg.penalties.TotalVariation(0.1, l1_weight=0.5, axis=0),
        lambda x: 0.1 * cp.sum(cp.abs(cp.diff(x, axis=0))) + 0.05 * cp.sum(cp.abs(x)),
        lambda rng: np.repeat(sample_sparse(rng)[:2] + np.eye(2, SHAPE[1]), SHAPE[0] // 2, axis=0),
        lambda x: np.abs(np.concatenate([np.diff(x, axis=0), x])),
    ),
}


@functools.cache
def solve_reference(name, seed):
    """Return the features, the labels, CVXPY's solution and the objective function."""
    problem, rng, size = PROBLEMS[name], np.random.default_rng(seed), np.prod(SHAPE)
    features = rng.normal(size=(ROW_COUNT, size)) + 0.3 * rng.normal(size=(ROW_COUNT, 1))
    if name == "Matrix completion":
        observed = rng.permutation(size)[: size * 3 // 4]
        features = np.eye(size)[rng.choice(observed, ROW_COUNT)] * size**0.5
    labels = features @ problem.sample_truth(rng).ravel() + 0.5 * rng.normal(size=ROW_COUNT)
    x = cp.Variable(SHAPE)
    objective = cp.sum_squares(features @ cp.vec(x, "C") - labels) / (2 * ROW_COUNT)
    objective += problem.make_expression(x)
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10)
    solution = x.value

    def evaluate(point):
        x.value = np.asarray(point, float)
        return objective.value

    return features, labels, solution, evaluate


def train(tx, features, labels, is_noisy, key):
    def step(carry, key):
        x, state = carry
        rows = jax.random.randint(key, (BATCH_SIZE,), 0, ROW_COUNT)
        counts = jnp.zeros(ROW_COUNT, x.dtype).at[rows].add(1 / BATCH_SIZE)
        residuals = jnp.where(is_noisy, counts, 1 / ROW_COUNT) * (features @ x.ravel() - labels)
        updates, state = tx.update((residuals @ features).reshape(SHAPE), state, x)
        return (optax.apply_updates(x, updates), state), None

    x = jnp.zeros(SHAPE)
    return jax.lax.scan(step, (x, tx.init(x)), jax.random.split(key, STEP_COUNT))[0][0]


def measure(name, optimizer, seeds, wrap=pg.constrain):
    """Return, as `[3, exact or noisy, seed]`: the final over the initial gap, the fraction of the
    optimum's zeros that are exact, and the fraction of its non-zeros that are non-zero."""
    problem, references = PROBLEMS[name], [solve_reference(name, seed) for seed in seeds]
    tx = wrap(OPTIMIZERS[optimizer](optax.cosine_decay_schedule(1.0, STEP_COUNT)), problem.penalty)
    run = jax.vmap(jax.vmap(functools.partial(train, tx), (0, 0, None, 0)), (None, None, 0, None))
    features, labels = (jnp.array([reference[i] for reference in references]) for i in range(2))
    keys = jax.vmap(jax.random.key)(jnp.array(seeds))
    points = np.asarray(jax.jit(run)(features, labels, jnp.array([False, True]), keys), float)

    def score(point, reference):
        _, _, solution, evaluate = reference
        optimum = evaluate(np.where(abs(solution) < 1e-7, 0, solution))
        gap = (evaluate(point) - optimum) / (evaluate(np.zeros(SHAPE)) - optimum)
        expected, actual = problem.compute_terms(solution) < 1e-5, problem.compute_terms(point) == 0
        return gap, actual[expected].mean(), 1 - actual[~expected].mean()

    return np.moveaxis([list(map(score, row, references, strict=True)) for row in points], -1, 0)
