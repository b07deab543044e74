"""Test average precision after training on labels of which a fraction is flipped."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from benchmarks.quality._training import (
    fit_params,
    make_oracle_losses,
    select_test_loss,
    summarize_seeds,
)

IS_SLOW = True
KEY_FIELDS = ("task", "flip_fraction", "checkpoint")
LOSS_FIELDS = {
    "direct, eps > 0": "direct_positive",
    "direct, eps < 0": "direct_negative",
    "hinge": "hinge",
    "perceptron": "perceptron",
    "AP-Loss": "ap_loss",
    "cross-entropy": "cross_entropy",
}
COLUMNS = {
    "Task": "{task}",
    "Flipped": "{flip_fraction:.0%}",
    "Checkpoint": "{checkpoint}",
    **{name: f"{{{field}:.3f}} ± {{{field}_std:.3f}}" for name, field in LOSS_FIELDS.items()},
}

AP = pg.oracles.AveragePrecision()
LOSSES = make_oracle_losses(AP, 1.0) | {
    "AP-Loss": lambda scores, labels, *_: pg.ap_loss(scores, labels),
    "cross-entropy": lambda scores, labels, *_: optax.sigmoid_binary_cross_entropy(scores, labels),
}
# The score scale tunes each loss's own scale: eps, the margin, the ramp or the temperature.
HYPERPARAMETER_GRID = list(itertools.product((1e-3, 3e-3, 1e-2), (0.1, 1.0, 10.0)))
CHECKPOINT_COUNT = 10


def _apply_network(layers: list, x: Array) -> Array:
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return (x @ layers[-1][0] + layers[-1][1])[:, 0]


def _init_layers(rng: np.random.Generator, sizes: tuple, scale: Callable[[int], float]) -> list:
    pairs = itertools.pairwise(sizes)
    return [
        (np.float32(rng.normal(0, scale(a), (a, b))), np.zeros(b, np.float32)) for a, b in pairs
    ]


def _make_synthetic_task(rng: np.random.Generator, seed: int) -> tuple:
    """Song et al.'s task: the top fifth of Gaussian points by a random four-layer network."""
    x, sizes = rng.normal(size=(20_000, 10)), (10, 32, 32, 32, 1)
    scores = _apply_network(_init_layers(rng, sizes, lambda _: 1), x)
    return (
        x,
        np.asarray(scores > np.quantile(scores, 0.8)),
        sizes,
        {"epoch_count": 40, "batch_size": 1000},
    )


def _make_digits_task(rng: np.random.Generator, seed: int) -> tuple:
    """One digit against the rest, in full batches."""
    x, y = load_digits(return_X_y=True)
    order = rng.permutation(len(x))
    return x[order] / 16, y[order] == seed, (64, 64, 1), {"epoch_count": 200, "batch_size": 718}


@functools.partial(jax.jit, static_argnames=("name", "epoch_count", "batch_size"))
def _train_and_evaluate(
    name: str,
    layers: list,
    splits: list,
    learning_rate: float,
    scale: float,
    epoch_count: int,
    batch_size: int,
) -> Array:
    """Return the validation and test loss at each checkpoint."""

    def loss_fn(layers: list, data: tuple, key: Array) -> Array:
        return LOSSES[name](scale * _apply_network(layers, data[0]), data[1], None, key).mean()

    def evaluate(layers: list) -> Array:
        return jnp.stack(
            [pg.direct_loss(_apply_network(layers, x), y, AP, 1.0) for x, y in splits[1:]]
        )

    params_by_epoch = fit_params(
        loss_fn,
        layers,
        optax.adam(learning_rate),
        splits[0],
        jax.random.key(0),
        epoch_count=epoch_count,
        batch_size=batch_size,
    )
    checkpoint_interval = epoch_count // CHECKPOINT_COUNT
    return jax.lax.map(
        evaluate,
        jax.tree.map(lambda x: x[checkpoint_interval - 1 :: checkpoint_interval], params_by_epoch),
    )


def _run_grid(
    make_task: Callable, flip_fraction: float, seed: int, grid: list
) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    x, true_labels, sizes, schedule = make_task(rng, seed)
    # The splits are 40% train and 10% validation, with flipped labels, and 50% test, without.
    split_indices = [int(0.4 * len(x)), len(x) // 2]
    labels = true_labels ^ (
        (rng.random(len(x)) < flip_fraction) & (np.arange(len(x)) < split_indices[1])
    )
    splits = list(zip(*(np.split(np.float32(a), split_indices) for a in (x, labels)), strict=True))
    layers = _init_layers(rng, sizes, lambda fan_in: (2 / fan_in) ** 0.5)
    return {
        name: np.array(
            [_train_and_evaluate(name, layers, splits, *setting, **schedule) for setting in grid]
        )
        for name in LOSSES
    }


def generate_rows(config: Config) -> Iterator[Row]:
    grid = HYPERPARAMETER_GRID[:1] if config.is_small else HYPERPARAMETER_GRID
    for task, make_task, flip_fraction, seed_count in (
        ("Synthetic", _make_synthetic_task, 0.0, 5),
        ("Synthetic", _make_synthetic_task, 0.2, 5),
        ("Digits", _make_digits_task, 0.2, 10),
    ):
        if not config.is_selected(task, flip_fraction):
            continue
        seeds = range(2 if config.is_small else seed_count)
        results = [_run_grid(make_task, flip_fraction, seed, grid) for seed in seeds]
        for checkpoint, checkpoints in ("last", slice(-1, None)), ("best", slice(None)):
            row = {"task": task, "flip_fraction": flip_fraction, "checkpoint": checkpoint}
            for name, field in LOSS_FIELDS.items():
                losses = [select_test_loss(result[name][:, checkpoints]) for result in results]
                row |= summarize_seeds(field, 1 - np.array(losses))
            yield row
