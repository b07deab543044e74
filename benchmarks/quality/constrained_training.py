"""Test loss of `constrain`, `project_onto` and a reparametrization, each at its tuned rate."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.quality._constrained_tasks import STEP_COUNT, Task, generate_tasks

DATA_FILES = ("en_ewt-ud-dev.conllu", "en_ewt-ud-test.conllu")
KEY_FIELDS = ("task", "optimizer")
COLUMNS = {
    "Task": "{task}",
    "Optimizer": "{optimizer}",
    "`constrain`": "{constrain_loss:.3f}",
    "`project_onto`": "{project_onto_loss:.3f}",
    "Reparametrized": "{reparametrized_loss:.3f}",
    "Difference": "{difference:+.3f} ± {difference_error:.3f}",
    "At 3x the rates": "{fast_difference:+.3f} ± {fast_difference_error:.3f}",
    "Rates": "{constrain_rate:.2g} / {project_onto_rate:.2g} / {reparametrized_rate:.2g}",
}
SEED_COUNT = 3
RATES = 0.01 * 3.0 ** np.arange(-1, 5)
"""The last rate is not a candidate: it is three times the largest candidate."""


def _make_optimizer(name: str, rate: Array) -> optax.GradientTransformation:
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, STEP_COUNT // 10, STEP_COUNT)
    make = {"AdamW": optax.adamw, "Muon": optax.contrib.muon}[name]
    optimizer = make(lambda step: rate * shape(step), weight_decay=0.01)
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


@functools.cache
def _jit_gradients(compute_loss: Callable) -> Callable:
    """Return the gradients of all runs. Every method shares this program."""
    return jax.jit(jax.vmap(jax.grad(compute_loss)))


@functools.cache
def _jit_losses(compute_loss: Callable) -> Callable:
    return jax.jit(lambda runs, split: jax.lax.map(lambda run: compute_loss(run, split), runs))


def train_all(task: Task, optimizer: str, method: str) -> tuple[np.ndarray, ...]:
    """Return the validation and test losses, of shape `[rates, seeds]`."""
    model, is_reparametrized = task.model, method == "reparametrized"

    def make_rules(step: Array) -> dict:
        return {"constrained": task.make_set(step)}

    def map_constrained(fn: Callable, params: dict) -> dict:
        mapped = (
            {"constrained": jax.tree.map(fn, params["constrained"])} if is_reparametrized else {}
        )
        return params | mapped

    def get_weights(params: dict, step: Array) -> dict:
        return map_constrained(lambda leaf: task.reparametrize(leaf, step), params)

    def make_tx(rate: Array) -> optax.GradientTransformation:
        tx = _make_optimizer(optimizer, rate)
        if method == "project_onto":
            return optax.chain(tx, pg.project_onto(make_rules, diagnostics_interval=None))
        return tx if is_reparametrized else pg.constrain(tx, make_rules, diagnostics_interval=None)

    def init(rate: Array, seed: Array) -> tuple:
        params = pg.project(model.init(jax.random.key(seed)), make_rules)
        params = map_constrained(task.invert, params)
        return get_weights(params, 0), params, make_tx(rate).init(params)

    def update(rate: Array, gradients: dict, params: dict, state: tuple, step: Array) -> tuple:
        (gradients,) = jax.vjp(lambda params: get_weights(params, step), params)[1](gradients)
        updates, state = make_tx(rate).update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        return get_weights(params, step + 1), params, state

    rates = jnp.repeat(jnp.float32(RATES), SEED_COUNT)
    seeds = np.tile(np.arange(SEED_COUNT), len(RATES))
    weights, *carry = jax.jit(jax.vmap(init))(rates, seeds)
    update_all = jax.jit(jax.vmap(update, (0, 0, 0, 0, None)))
    rng, (examples, *held_out) = np.random.default_rng(0), model.splits
    for step in range(STEP_COUNT):
        indices = rng.integers(len(examples), size=(SEED_COUNT, model.batch_size))[seeds]
        gradients = _jit_gradients(model.compute_loss)(weights, examples[indices])
        weights, *carry = update_all(rates, gradients, *carry, step)
    losses = (_jit_losses(model.compute_loss)(weights, split) for split in held_out)
    return tuple(np.asarray(loss).reshape(len(RATES), SEED_COUNT) for loss in losses)


def generate_rows(config: Config) -> Iterator[Row]:
    for task in generate_tasks(*(config.data_directory / name for name in DATA_FILES)):
        for optimizer in task.optimizers:
            if not config.is_selected(task.name, optimizer):
                continue
            row: Row = {"task": task.name, "optimizer": optimizer}
            results = {}
            for method in "constrain", "project_onto", "reparametrized":
                validation, test = train_all(task, optimizer, method)
                best = np.nanargmin(validation.mean(1)[:-1])
                results[method] = test[best : best + 2]
                row |= {f"{method}_loss": test[best].mean(), f"{method}_rate": RATES[best]}
            differences = results["constrain"] - results["project_onto"]
            for name, paired in zip(("difference", "fast_difference"), differences, strict=True):
                row |= {name: paired.mean(), f"{name}_error": paired.std(ddof=1) / SEED_COUNT**0.5}
            yield row | {
                "targets": dict.fromkeys(("difference", "fast_difference"), at_most(0.005))
            }
