"""Mean boundary error, in frames, of a linear aligner on generated speech-like sequences."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from benchmarks.quality._training import (
    fit_params,
    make_oracle_losses,
    select_test_loss,
    summarize_seeds,
)

IS_SLOW = True
COLUMNS = {"Loss": "{loss}", "Test error": "{error:.3f} ± {error_std:.3f}"}

PHONE_COUNT, CHANNEL_COUNT, FRAME_COUNT, SYMBOL_COUNT, SEEDS = 12, 8, 64, 8, range(5)
ORACLE = pg.oracles.BoundaryError()
LOSSES = make_oracle_losses(ORACLE, 30.0)
HYPERPARAMETER_GRID = list(itertools.product((3e-3, 1e-2, 3e-2), (0.1, 1.0, 10.0)))


def _generate_sequences(rng: np.random.Generator, sequence_count: int) -> tuple[np.ndarray, ...]:
    """Return frames (smoothed, noisy phone features), phones, per-frame symbols and a mask."""
    phone_features, phones = (
        rng.normal(size=(PHONE_COUNT, CHANNEL_COUNT)),
        rng.integers(PHONE_COUNT, size=(sequence_count, SYMBOL_COUNT)),
    )
    is_valid_symbol = np.arange(SYMBOL_COUNT) < rng.integers(
        4, SYMBOL_COUNT + 1, (sequence_count, 1)
    )
    end_frames = (
        rng.integers(2, FRAME_COUNT // SYMBOL_COUNT + 1, phones.shape) * is_valid_symbol
    ).cumsum(1)
    symbols = (np.arange(FRAME_COUNT)[:, None] >= end_frames[:, None]).sum(2)
    signal = phone_features[np.take_along_axis(phones, symbols.clip(max=SYMBOL_COUNT - 1), 1)]
    for t in range(1, FRAME_COUNT):
        signal[:, t] += 0.5 * (signal[:, t - 1] - signal[:, t])
    frames = np.pad(signal + rng.normal(0, 1.5, signal.shape), ((0, 0), (0, 2), (0, 0)))
    windows = [frames[:, k : k + FRAME_COUNT] for k in range(3)] + [
        np.ones((sequence_count, FRAME_COUNT, 1))
    ]
    is_valid = (symbols < SYMBOL_COUNT)[:, :, None] & is_valid_symbol[:, None]
    return np.float32(np.concatenate(windows, 2)), phones, symbols, is_valid


@functools.partial(jax.jit, static_argnums=0)
def _train_and_evaluate(
    name: str, splits: list, learning_rate: float, scale: float, key: Array
) -> list[Array]:
    def loss_fn(weights: Array, data: tuple, key: Array, name: str = name) -> Array:
        frames, phones, symbols, is_valid = data
        return LOSSES[name](scale * frames @ weights[phones].mT, symbols, is_valid, key).mean()

    initial_weights, tx = (
        jnp.zeros((PHONE_COUNT, splits[0][0].shape[-1])),
        optax.adam(optax.cosine_decay_schedule(learning_rate, 150)),
    )
    weights = fit_params(
        loss_fn, initial_weights, tx, splits[0], key, epoch_count=10, batch_size=32
    )[-1]
    return [loss_fn(weights, split, key, "direct, eps < 0") for split in splits[1:]]


def generate_rows(config: Config) -> Iterator[Row]:
    tasks = [_generate_sequences(np.random.default_rng(seed), 2000) for seed in SEEDS]
    tasks = [list(zip(*(np.split(x, [480, 1000]) for x in task), strict=True)) for task in tasks]
    grid = HYPERPARAMETER_GRID[:1] if config.is_small else HYPERPARAMETER_GRID
    for name in filter(config.is_selected, LOSSES):
        errors = [
            select_test_loss(
                [_train_and_evaluate(name, splits, *setting, jax.random.key(0)) for setting in grid]
            )
            for splits in tasks
        ]
        yield {"loss": name} | summarize_seeds("error", errors)
