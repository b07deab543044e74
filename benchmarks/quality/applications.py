"""Constrained models on real tasks, each trained with `constrain` and Adam."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.decomposition import NMF
from sklearn.model_selection import train_test_split

import projgrad as pg
from benchmarks.harness.sections import Config, Row
from projgrad import sets

COLUMNS = {
    "Task": "{task}",
    "projgrad": "error {error:.2f}|objective {objective:.7f}|accuracy {accuracy:.1%}",
    "Reference": (
        "scikit-learn: {peer_error:.2f}|CVXPY: {peer_objective:.7f}|"
        "unconstrained: {baseline_accuracy:.1%}"
    ),
    "Constraint check": (
        "product of layer norms {norm_product:.2f}, largest Jacobian norm {max_jacobian_norm:.2f}|"
        "at most {max_nonzero_count} of 4 non-zero"
    ),
}


def _minimize(
    loss_fn: Callable[[Any, Array], Array],
    initial_params: Any,
    rules: Any,
    learning_rate: float,
    step_count: int,
) -> Any:
    tx = pg.constrain(optax.adam(optax.cosine_decay_schedule(learning_rate, step_count)), rules)

    def step(carry: tuple, key: Array) -> tuple[tuple, None]:
        params, state = carry
        updates, state = tx.update(jax.grad(loss_fn)(params, key), state, params)
        return (optax.apply_updates(params, updates), state), None

    initial_params = pg.project(jax.tree.map(jnp.float32, initial_params), rules)
    return jax.lax.scan(
        step,
        (initial_params, tx.init(initial_params)),
        jax.random.split(jax.random.key(0), step_count),
    )[0][0]


def _run_factorization(rng: np.random.Generator) -> Row:
    x = load_digits().data / 16
    initial_params = rng.uniform(0, 0.3, (len(x), 16)), rng.uniform(0, 0.3, (16, 64))
    w, h = _minimize(
        lambda p, _: ((p[0] @ p[1] - x) ** 2).mean(), initial_params, sets.NonNegative(), 0.03, 3000
    )
    peer_error = NMF(16, max_iter=5000, tol=1e-6, random_state=0).fit(x).reconstruction_err_
    return {"error": np.linalg.norm(w @ h - x), "peer_error": peer_error}


def _run_portfolio(rng: np.random.Generator) -> Row:
    factors, mean = rng.normal(0, 0.1, (200, 5)), rng.normal(0.05, 0.03, 200)
    covariance = factors @ factors.T + np.diag(rng.uniform(0.01, 0.1, 200))

    def loss_fn(w: Array, _: None = None) -> Array:
        return 10 * w @ covariance @ w - mean @ w

    weights = np.float64(_minimize(loss_fn, np.zeros(200), sets.CappedSimplex(0.03), 0.003, 2000))
    w = cp.Variable(200)
    objective = cp.Minimize(10 * cp.quad_form(w, covariance) - mean @ w)
    optimum = cp.Problem(objective, [w >= 0, w <= 0.03, cp.sum(w) == 1]).solve(cp.CLARABEL)
    return {"objective": loss_fn(weights), "peer_objective": optimum}


def _train_classifier(
    apply_model: Callable, initial_params: dict, rules: dict
) -> tuple[dict, float, np.ndarray]:
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(np.float32(x / 16), y, stratify=y, random_state=0)

    def loss_fn(params: dict, key: Array) -> Array:
        indices = jax.random.choice(key, len(x), (128,))
        logits = jax.vmap(functools.partial(apply_model, params))(jnp.asarray(x)[indices])
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, jnp.asarray(y)[indices]
        ).mean()

    params = _minimize(loss_fn, initial_params, rules, 0.01, 1000)
    return (
        params,
        np.mean(jax.vmap(functools.partial(apply_model, params))(x_test).argmax(1) == y_test),
        x_test,
    )


def _run_lipschitz_cnn(rng: np.random.Generator) -> Row:
    def convolve(kernel: Array, x: Array) -> Array:
        return jax.lax.conv_general_dilated(
            x.reshape(1, 8, 8, 1),
            kernel,
            (1, 1),
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        ).ravel()

    def apply_model(params: dict, x: Array) -> Array:
        return abs(convolve(params["conv"], x)) @ params["dense"]

    initial_params = {
        "conv": rng.normal(0, 0.1, (3, 3, 1, 8)),
        "dense": rng.normal(0, 0.1, (512, 10)),
    }
    rules = {"conv": sets.ConvSpectralBall(1.0, (10, 10)), "dense": sets.SpectralBall(8.0)}
    params, accuracy, x = _train_classifier(apply_model, initial_params, rules)
    layers = jax.jacobian(convolve, 1)(params["conv"], x[0]), params["dense"]
    norm_product = np.prod([np.linalg.norm(np.float64(layer), 2) for layer in layers])
    max_jacobian_norm = np.linalg.norm(
        np.float64(jax.vmap(jax.jacobian(apply_model, 1), (None, 0))(params, x)), 2, (1, 2)
    ).max()
    if not max_jacobian_norm <= norm_product <= 8:
        raise AssertionError(f"Expected {max_jacobian_norm=} <= {norm_product=} <= 8.")
    return {
        "accuracy": accuracy,
        "norm_product": norm_product,
        "max_jacobian_norm": max_jacobian_norm,
        "baseline_accuracy": _train_classifier(apply_model, initial_params, {})[1],
    }


def _run_pruning(rng: np.random.Generator) -> Row:
    def apply_model(params: dict, x: Array) -> Array:
        return jax.nn.relu(x @ params["in"]) @ params["out"]

    initial_params, rules = (
        {"in": rng.normal(0, 0.15, (64, 32)), "out": rng.normal(0, 0.15, (32, 10))},
        {"*": sets.NMSparse(2, 4, axis=0)},
    )
    dense, dense_accuracy, _ = _train_classifier(apply_model, initial_params, {})
    sparse, sparse_accuracy, _ = _train_classifier(apply_model, dense, rules)
    max_nonzero_count = max(
        (np.reshape(w, (-1, 4, w.shape[1])) != 0).sum(1).max() for w in sparse.values()
    )
    return {
        "accuracy": sparse_accuracy,
        "max_nonzero_count": max_nonzero_count,
        "baseline_accuracy": dense_accuracy,
    }


def _run_copy_task(rng: np.random.Generator) -> Row:
    length, delay, hidden_size = 10, 100, 96

    def predict_symbols(params: dict, key: Array) -> tuple[Array, Array]:
        symbols = jax.random.randint(key, (length, 32), 2, 10)
        inputs = jnp.pad(symbols, ((0, delay + length), (0, 0))).at[length + delay - 1].set(1)

        def step(state: Array, symbol: Array) -> tuple[Array, Array]:
            state = state @ params["recurrent"] + params["in"][symbol]
            state = jnp.sign(state) * jax.nn.relu(abs(state) + params["bias"])
            return state, state

        _, states = jax.lax.scan(step, jnp.zeros((32, hidden_size)), inputs)
        return states[-length:] @ params["out"], symbols

    def compute_accuracy(rules: dict) -> float:
        def loss_fn(params: dict, key: Array) -> Array:
            return optax.softmax_cross_entropy_with_integer_labels(
                *predict_symbols(params, key)
            ).mean()

        params = _minimize(loss_fn, initial_params, rules, 1e-3, 1500)
        logits, symbols = jax.vmap(functools.partial(predict_symbols, params))(
            jax.random.split(jax.random.key(1), 30)
        )
        return np.mean(logits.argmax(-1) == symbols)

    initial_params = {
        "recurrent": np.linalg.qr(rng.normal(size=(hidden_size, hidden_size))).Q,
        "bias": np.zeros((1, hidden_size)),
    }
    initial_params |= {
        "in": rng.normal(0, 0.1, (10, hidden_size)),
        "out": np.zeros((hidden_size, 10)),
    }
    return {
        "accuracy": compute_accuracy({"recurrent": sets.Stiefel()}),
        "baseline_accuracy": compute_accuracy({}),
    }


def generate_rows(config: Config) -> Iterator[Row]:
    tasks = {
        "NMF of the digits, rank 16": _run_factorization,
        "200 generated assets, at most 3% each": _run_portfolio,
        "A digits CNN with Lipschitz bound 8": _run_lipschitz_cnn,
        "An orthogonal RNN recalls 10 symbols after 100 steps": _run_copy_task,
        "A digits MLP pruned to 2:4": _run_pruning,
    }
    for name in filter(config.is_selected, tasks):
        yield {"task": name} | tasks[name](np.random.default_rng(0))
