"""Test loss of a linear model trained from zero weights with default noise, by eps."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from benchmarks.quality._training import fit_params
from projgrad import oracles, solvers

IS_SLOW = True
ABS_EPS_VALUES = (0.1, 0.3, 1, 3, 10, 30, 100)
KEY_FIELDS = ("oracle", "sign")
COLUMNS = {
    "Oracle": "{oracle}",
    "Sign": "{sign}",
    **{str(eps): f"{{loss_{index}:.3g}}" for index, eps in enumerate(ABS_EPS_VALUES)},
    "Teacher": "{teacher_loss:.3g}",
    "Recommended": "{recommended_eps}",
}

FEATURE_COUNT, TRAIN_SIZE, SEEDS = 30, 256, range(3)


class Task(NamedTuple):
    oracle: oracles.Oracle
    shape: tuple[int, ...]
    make_targets: Callable[[Array], Array]
    """Maps the true scores, whose magnitude is about 1, to targets."""
    recommended_eps: float
    """The eps that the oracle's docstring recommends."""
    bias: float = 0.0


def _select_top_ten(true_scores: Array) -> Array:
    return solvers.TopK(10)(true_scores)


_SPANNING_TREE = solvers.SpanningTree(list(itertools.combinations(range(7), 2)))
TASKS = {
    "Enumerated": Task(oracles.Enumerated(), (10,), jnp.negative, -3),
    "AveragePrecision": Task(oracles.AveragePrecision(), (50,), _select_top_ten, 1),
    "NDCG": Task(oracles.NDCG(), (50,), _select_top_ten, 1),
    "F1, about 10 positives": Task(
        oracles.F1(), (50,), lambda true_scores: true_scores > 0, -10, -0.94
    ),
    "Hamming(TopK)": Task(oracles.Hamming(solvers.TopK(10)), (50,), _select_top_ten, -3),
    "Hamming(Assignment)": Task(
        oracles.Hamming(solvers.Assignment()), (5, 5), solvers.Assignment(), -3
    ),
    "Regret(Knapsack)": Task(
        oracles.Regret(solvers.Knapsack(np.arange(20) % 5 + 1, 15)), (20,), jnp.positive, -10
    ),
    "Regret(SpanningTree)": Task(oracles.Regret(_SPANNING_TREE), (21,), jnp.positive, -10),
    "BoundaryError": Task(oracles.BoundaryError(), (30, 5), solvers.Alignment(), -30),
}


@functools.partial(jax.jit, static_argnums=0)
def _compute_test_losses(name: str, eps: float, seed: int) -> tuple[Array, Array]:
    """Return the test loss of the trained model and of the teacher that generated the data."""
    oracle, shape, make_targets, _, bias = TASKS[name]
    keys = jax.random.split(jax.random.key(seed), 4)
    x = jax.random.normal(keys[0], (4 * TRAIN_SIZE, *shape, FEATURE_COUNT))
    x = x.at[..., 0].set(1)
    teacher = (jax.random.normal(keys[1], (FEATURE_COUNT,)) / FEATURE_COUNT**0.5).at[0].set(bias)
    true_scores = x @ teacher + 0.5 * jax.random.normal(keys[2], x.shape[:-1])
    data = x, make_targets(true_scores)

    def loss_fn(weights: Array, data: tuple, key: Array) -> Array:
        return pg.direct_loss(data[0] @ weights, data[1], oracle, eps, key=key).mean()

    train, test = (
        [array[split] for array in data] for split in (slice(TRAIN_SIZE), slice(TRAIN_SIZE, None))
    )
    tx = optax.adam(optax.cosine_decay_schedule(0.05, 160))
    weights = fit_params(
        loss_fn, jnp.zeros(FEATURE_COUNT), tx, train, keys[3], epoch_count=10, batch_size=16
    )[-1]
    return loss_fn(weights, test, keys[3]), loss_fn(teacher, test, keys[3])


def generate_rows(config: Config) -> Iterator[Row]:
    seeds = SEEDS[:1] if config.is_small else SEEDS
    for name, sign in itertools.product(filter(config.is_selected, TASKS), (-1, 1)):
        recommended_eps = TASKS[name].recommended_eps
        row = {
            "oracle": name,
            "sign": "+" if sign > 0 else "-",
            "recommended_eps": recommended_eps if np.sign(recommended_eps) == sign else None,
        }
        for index, abs_eps in enumerate(ABS_EPS_VALUES):
            losses = [_compute_test_losses(name, float(sign * abs_eps), seed) for seed in seeds]
            row[f"loss_{index}"], row["teacher_loss"] = np.mean(losses, axis=0)
        yield row
