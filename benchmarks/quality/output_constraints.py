"""`Lagrangian` against a fixed penalty and a threshold that are tuned on a validation set."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.quality import _output_tasks as tasks

KEY_FIELDS = "task", "method"
COLUMNS = {
    "Task": "{task}",
    "Method": "{method}",
    "Largest training distance from the bound": "{distance:.4f}",
    "Test value": "{value:.3f} ± {value_deviation:.3f}",
    "Test recall or accuracy": "{score:.3f} ± {score_deviation:.3f}",
}
BATCH_SIZE, WEIGHTS = 256, (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


def select_best(name: str, candidates: Any) -> Any:
    """Select for each seed the best candidate that is feasible in validation, or the nearest."""
    evaluate = jax.vmap(jax.vmap(functools.partial(tasks.compute_outputs, name), (0, None)))
    _, values, scores = jax.jit(evaluate)(candidates, tasks.load_splits()[1])
    violations = tasks.TASKS[name].compute_violation(values)
    best = jnp.where(violations <= tasks.TOLERANCE, scores, -violations).argmax(1)
    return jax.tree.map(lambda x: x[jnp.arange(len(best)), best], candidates)


def train_fixed_penalty(name: str, train: Any) -> Any:
    def train_one(data: tuple, weight: jax.Array) -> Any:
        def compute_loss(params: Any, batch: tuple) -> jax.Array:
            loss, value, _ = tasks.compute_outputs(name, params, batch)
            return loss + weight * tasks.TASKS[name].compute_violation(value)

        return train(data, loss_fn=compute_loss)[0]

    train_all = jax.jit(jax.vmap(jax.vmap(train_one, (None, 0)), (0, None)))
    return select_best(name, train_all(tasks.load_splits()[0], jnp.array(WEIGHTS)))


def train_threshold(name: str, train: Any) -> Any:
    """Train on cross-entropy. Then tune one threshold, or for the gap one for each group."""

    def compute_loss(params: Any, batch: tuple) -> jax.Array:
        scores = (batch[0] @ params["w"])[:, 0] + params["b"][0]
        return optax.sigmoid_binary_cross_entropy(scores, batch[1]).mean()

    def add_offsets(data: tuple) -> Any:
        params, offsets = train(data, loss_fn=compute_loss)[0], jnp.linspace(-3, 3, 241)
        field = "group_offset" if name == tasks.GAP else "b"
        return jax.vmap(lambda offset: params | {field: params.get(field, 0) + offset})(offsets)

    return select_best(name, jax.jit(jax.vmap(add_offsets))(tasks.load_splits()[0]))


def generate_rows(config: Config) -> Iterator[Row]:
    training_set, _, test_set = tasks.load_splits()
    step_count = 20 if config.is_small else 2000
    for name, task in tasks.TASKS.items():
        train = functools.partial(tasks.train, name, step_count=step_count, batch_size=BATCH_SIZE)
        evaluate = jax.jit(jax.vmap(functools.partial(tasks.compute_outputs, name)))
        methods = {
            "Lagrangian": lambda _, train: jax.jit(jax.vmap(train))(training_set)[0],
            "Tuned fixed penalty": train_fixed_penalty,
        } | ({} if name == tasks.ACTIVATION else {"Tuned threshold": train_threshold})
        for method, fit in methods.items():
            if not config.is_selected(name, method):
                continue
            params = fit(name, train)
            training_values = evaluate(params, training_set)[1]
            _, values, scores = map(np.asarray, evaluate(params, test_set))
            yield {
                "task": name,
                "method": method,
                "distance": abs(abs(training_values) - task.upper).max(),
                "value": values.mean(),
                "value_deviation": values.std(),
                "score": scores.mean(),
                "score_deviation": scores.std(),
                "targets": {"distance": at_most(0.005 if method == "Lagrangian" else None)},
            }
