"""The optimality gap of `constrain` and `project_onto` with exact, noisy and sparse gradients."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness import reference_projections as reference
from benchmarks.harness.sections import Config, Row, at_least, at_most
from projgrad import sets

IS_SLOW = True
KEY_FIELDS = ("set", "optimizer")
SHAPE, STEP_COUNT = (48, 8), 12_000
REGIMES = {
    "exact": (0.0, 1.0, True),
    "noisy": (0.5, 1.0, True),
    "sparse": (0.0, 0.02, True),
    "sparse_noisy": (0.1, 0.02, True),
    "sparse_constant": (0.0, 0.02, False),
}
"""The noise's standard deviation, the probability that a row has a gradient, and rate decay."""
COLUMNS = {"Set": "{set}", "Optimizer": "{optimizer}"} | {
    header: f"{{{name}_gap:.0e}} / {{baseline_{name}_gap:.0e}}"
    for header, name in zip(
        ["Exact", "Noisy", "Sparse", "Sparse, noisy", "Sparse, constant rate"], REGIMES, strict=True
    )
}
COLUMNS["Zeros, sparse"] = "{sparse_zeros:.0%} / {baseline_sparse_zeros:.0%}"
COLUMNS["Zeros, sparse and noisy"] = "{sparse_noisy_zeros:.0%} / {baseline_sparse_noisy_zeros:.0%}"
OPTIMIZERS = {
    "momentum": lambda decay: optax.sgd(lambda step: 0.1 * decay(step), 0.9),
    "adam": lambda decay: optax.adam(lambda step: 0.01 * decay(step)),
    "adagrad": lambda decay: optax.adagrad(lambda step: 0.5 * decay(step)),
    "lion": lambda decay: optax.lion(lambda step: 0.002 * decay(step), weight_decay=0),
    "muon": lambda decay: optax.contrib.muon(lambda step: 0.02 * decay(step)),
}


def _project_spectral_ball(x: np.ndarray) -> np.ndarray:
    return 4 * reference.project_spectral_ball(x / 4)


SETS = {
    "NonNegative": (sets.NonNegative(), lambda x: np.maximum(x, 0)),
    "L2Ball, rows": (sets.L2Ball(axis=1), lambda x: reference.project_l2_ball(x, 1.0, 1)),
    "Simplex, rows": (sets.Simplex(axis=1), lambda x: reference.project_simplex(x, 1.0, 1)),
    "L1Ball, rows": (sets.L1Ball(2.0, axis=1), lambda x: reference.project_l1_ball(x, 2.0, 1)),
    "L2Ball, whole table": (sets.L2Ball(8.0), lambda x: reference.project_l2_ball(x, 8.0)),
    "L1Ball, whole table": (sets.L1Ball(80.0), lambda x: reference.project_l1_ball(x, 80.0)),
    "SpectralBall": (sets.SpectralBall(4.0), _project_spectral_ball),
}


def _train(make_optimizer: Callable, hessian: Array, target: Array, initial: Array) -> np.ndarray:
    """Return the final table in each regime."""

    def train(samples: tuple, noise_std: Array, probability: Array, has_decay: Array) -> Array:
        cosine = optax.cosine_decay_schedule(1.0, STEP_COUNT)
        tx = make_optimizer(lambda step: jnp.where(has_decay, cosine(step), 1.0))

        def step(carry: tuple, sample: tuple) -> tuple[tuple, None]:
            (x, state), (noise, uniform) = carry, sample
            gradient = ((x - target) @ hessian + noise_std * noise) * (uniform < probability)
            updates, state = tx.update(gradient, state, x)
            return (optax.apply_updates(x, updates), state), None

        return jax.lax.scan(step, (initial, tx.init(initial)), samples)[0][0]

    rng = np.random.default_rng(1)
    samples = rng.normal(size=(STEP_COUNT, *SHAPE)), rng.random((STEP_COUNT, SHAPE[0], 1))
    regimes = map(jnp.array, zip(*REGIMES.values(), strict=True))
    return np.asarray(jax.jit(jax.vmap(train, (None, 0, 0, 0)))(samples, *regimes), np.float64)


def generate_rows(config: Config) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(SHAPE[1], SHAPE[1]))).Q
    hessian = basis * np.geomspace(1, 0.3, SHAPE[1]) @ basis.T
    target, point = rng.normal(size=(2, *SHAPE))

    def compute_loss(x: np.ndarray) -> float:
        return ((x - target) @ hessian * (x - target)).sum() / 2

    for name, (constraint, project) in SETS.items():
        initial = optimum = project(0.3 * point)
        for _ in range(300):
            optimum = project(optimum - (optimum - target) @ hessian)
        initial_gap, is_zero = compute_loss(initial) - compute_loss(optimum), optimum == 0
        for optimizer_name, make in OPTIMIZERS.items():
            if not config.is_selected(name, optimizer_name):
                continue
            row: Row = {"set": name, "optimizer": optimizer_name}
            methods = {
                "": lambda decay, make=make, s=constraint: pg.constrain(make(decay), s),
                "baseline_": lambda decay, make=make, s=constraint: optax.chain(
                    make(decay), pg.project_onto(s)
                ),
            }
            for prefix, method in methods.items():
                tables = _train(method, *map(np.float32, (hessian, target, initial)))
                for regime, x in zip(REGIMES, tables, strict=True):
                    np.testing.assert_allclose(x, project(x), atol=1e-5, equal_nan=False)
                    gap = abs(compute_loss(x) - compute_loss(optimum)) / initial_gap
                    row[f"{prefix}{regime}_gap"] = gap
                    if is_zero.any() and regime in ("sparse", "sparse_noisy"):
                        row[f"{prefix}{regime}_zeros"] = (x[is_zero] == 0).mean()
            targets = {
                f"{regime}_gap": at_most(max(1.5 * row[f"baseline_{regime}_gap"], 1e-4))
                for regime in REGIMES
            }
            targets |= {"exact_gap": at_most(1e-5)}
            targets |= {"sparse_zeros": at_least(0.9)} if is_zero.any() else {}
            yield row | {"targets": targets}
