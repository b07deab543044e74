"""Test regret of a linear model of shortest-path costs, with each loss tuned equally."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.quality._training import fit_params, summarize_seeds

DATA_FILES = ("grid5x5.npz",)
COLUMNS = {
    "Loss": "{loss}",
    "Learning rate": "{learning_rate:.2g}",
    "eps": "{eps:g}",
    "Validation regret": "{validation_regret:.2%}",
    "Test regret": "{regret:.2%} ± {regret_std:.2%}",
}
TRAIN_SIZE, VALIDATION_SIZE, EPOCH_COUNT, BATCH_SIZE, SEEDS = 1000, 200, 20, 32, range(5)

# Each loss gets 20 settings of `(learning_rate, eps)`.
DIRECT_GRID = list(itertools.product((0.01, 0.03, 0.1, 0.3), (-1.0, -3.0, -10.0, -30.0, 3.0)))
BASELINE_GRID = [(float(learning_rate), None) for learning_rate in np.geomspace(1e-3, 1, 20)]


def load_task(config: Config) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features with a constant column appended, the edge costs and the edges."""
    with np.load(config.data_directory / DATA_FILES[0]) as file:
        features = np.pad(file["features"], ((0, 0), (0, 1)), constant_values=1)
        return features, file["costs"], file["edges"]


def make_losses(solver: pg.solvers.BestPath) -> dict[str, Callable]:
    """Return each loss as a function of `(scores, true_scores, eps, key)`."""
    oracle = pg.oracles.Regret(solver)

    def make_direct_loss(**options: object) -> Callable:
        return lambda scores, true_scores, eps, key: pg.direct_loss(
            scores, true_scores, oracle, eps, key=key, **options
        )

    return {
        "direct": make_direct_loss(),
        "direct, one sample": make_direct_loss(noise=pg.noise.Gumbel(num_samples=1)),
        "direct, no noise": make_direct_loss(noise=pg.noise.Off()),
        "SPO+": lambda scores, true_scores, *_: pg.structured_hinge_loss(
            2 * scores, true_scores, oracle
        ),
        "squared error": lambda scores, true_scores, *_: (scores - true_scores) ** 2,
    }


def train_model(
    loss_fn: Callable, data: tuple, learning_rate: float, eps: float | None, key: Array
) -> Array:
    """Return the weights after training on `data = (features, costs)` with cosine decay."""

    def objective(weights: Array, batch: tuple[Array, Array], key: Array) -> Array:
        return loss_fn(-batch[0] @ weights, -batch[1], eps, key).mean()

    features, costs = data
    step_count = EPOCH_COUNT * (len(features) // BATCH_SIZE)
    tx = optax.adam(optax.cosine_decay_schedule(learning_rate, step_count))
    weights = jnp.zeros((features.shape[1], costs.shape[1]))
    return fit_params(
        objective, weights, tx, data, key, epoch_count=EPOCH_COUNT, batch_size=BATCH_SIZE
    )[-1]


def generate_rows(config: Config) -> Iterator[Row]:
    features, costs, edges = load_task(config)
    solver = pg.solvers.BestPath(edges, 0, 24)
    optimal_costs = (solver(-costs) * costs).sum(-1)

    def compute_regrets(train_fn: Callable, setting: tuple, start: int, stop: int) -> list[float]:
        """Train on the rows before `start`, and return each seed's regret on rows up to `stop`."""
        data, rows, regrets = (features[:start], costs[:start]), slice(start, stop), []
        for seed in SEEDS:
            paths = solver(-features[rows] @ train_fn(data, *setting, jax.random.key(seed)))
            regrets.append(float((paths * costs[rows]).sum() / optimal_costs[rows].sum() - 1))
        return regrets

    for name, loss_fn in make_losses(solver).items():
        if not config.is_selected(name):
            continue
        grid = DIRECT_GRID if name.startswith("direct") else BASELINE_GRID
        train_fn = jax.jit(functools.partial(train_model, loss_fn))
        validation_regrets = [
            np.mean(compute_regrets(train_fn, setting, TRAIN_SIZE - VALIDATION_SIZE, TRAIN_SIZE))
            for setting in (grid[:1] if config.is_small else grid)
        ]
        learning_rate, eps = setting = grid[np.argmin(validation_regrets)]
        yield {
            "loss": name,
            "learning_rate": learning_rate,
            "eps": eps,
            "validation_regret": min(validation_regrets),
            **summarize_seeds("regret", compute_regrets(train_fn, setting, TRAIN_SIZE, len(costs))),
            "targets": {"regret": at_most(0.076 if name == "direct" else None)},
        }
