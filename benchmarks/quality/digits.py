"""A linear classifier of scikit-learn's digits, trained from zero weights."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import projgrad as pg
from benchmarks.harness.sections import Config, Row

COLUMNS = {"Gradient": "{gradient}", "Mean": "{mean:.1%}", "Worst": "{minimum:.1%}"}

SEEDS = range(5)


def _compute_test_accuracy(gradient_tx: optax.GradientTransformationExtraArgs, seed: int) -> float:
    """Return the test accuracy after 500 full-batch Adam steps on `gradient_tx`'s gradients."""
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(
        np.float32(x / 16), y, test_size=0.25, stratify=y, random_state=seed
    )
    tx = optax.chain(gradient_tx, optax.adam(0.02))

    def apply_model(params: dict, x: Array) -> Array:
        return x @ params["w"] + params["b"]

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        params, state = carry
        scores, pullback = jax.vjp(lambda p: apply_model(p, x), params)
        updates, state = tx.update(None, state, scores=scores, pullback=pullback, targets=y)
        return (optax.apply_updates(params, updates), state), None

    params = {"w": jnp.zeros((64, 10)), "b": jnp.zeros((1, 10))}
    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=500)
    return float(np.mean(apply_model(params, x_test).argmax(-1) == y_test))


def _make_cross_entropy_tx() -> optax.GradientTransformationExtraArgs:
    def update(_: None, state: tuple, params: None, **batch: Array) -> tuple:
        def loss_fn(scores: Array) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(scores, batch["targets"]).mean()

        return batch["pullback"](jax.grad(loss_fn)(batch["scores"]))[0], state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def generate_rows(config: Config) -> Iterator[Row]:
    oracle = pg.oracles.Multiclass()
    gradient_txs = {"cross-entropy": _make_cross_entropy_tx()}
    for eps in (-10, -3, -1, 1, 3):
        gradient_txs[f"eps = {eps}"] = pg.direct_loss_grad(eps, oracle)
    for eps in (-1, 1):
        gradient_txs[f"eps = {eps}, no noise"] = pg.direct_loss_grad(
            eps, oracle, noise=pg.noise.Off()
        )
    for name, gradient_tx in gradient_txs.items():
        if config.is_selected(name):
            accuracies = [_compute_test_accuracy(gradient_tx, seed) for seed in SEEDS]
            yield {"gradient": name, "mean": np.mean(accuracies), "minimum": min(accuracies)}
