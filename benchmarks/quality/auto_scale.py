"""Training with `eps="auto"` and with a fixed eps, as the scores or the costs are scaled."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_least, at_most
from benchmarks.quality import _metric_tasks as tasks
from benchmarks.quality import paths
from benchmarks.quality._training import summarize_seeds

DATA_FILES = paths.DATA_FILES
SCALES, SEEDS = {"small": 1e-3, "unit": 1.0, "large": 1e3}, range(5)
KEY_FIELDS = ("task", "scaled", "eps")
COLUMNS = {
    "Task": "{task}",
    "Scaled": "{scaled}",
    "eps": "{eps}",
    **{f"x {scale:g}": f"{{{name}:.1%}} ± {{{name}_std:.1%}}" for name, scale in SCALES.items()},
}


def _summarize_scales(evaluate: Callable[[float, int], float]) -> Row:
    rows = [summarize_seeds(k, [evaluate(x, seed) for seed in SEEDS]) for k, x in SCALES.items()]
    return functools.reduce(dict.__or__, rows)


def _measure_digits(eps: str | float) -> Row:
    def compute_loss(scores: Array, labels: Array, key: Array, scale: float) -> Array:
        return pg.direct_loss(scale * scores, labels, pg.oracles.Multiclass(), eps)

    task = tasks.make_digits_task()
    train = jax.jit(functools.partial(tasks.train_model, task, tasks.Loss(compute_loss)))

    def evaluate(scale: float, seed: int) -> float:
        data, (x, labels) = task.make_splits(seed)
        return task.evaluate(task.apply_model(train(data, 0.003, scale, seed), x), labels)

    return _summarize_scales(evaluate)


def _make_path_benchmark(config: Config, eps: str | float) -> Callable[[str], Row]:
    features, costs, edges = paths.load_task(config)
    solver, split = pg.solvers.BestPath(edges, 0, 24), paths.TRAIN_SIZE

    def compute_loss(scores: Array, true_scores: Array, scales: tuple, key: Array) -> Array:
        oracle = pg.oracles.Regret(solver)
        return pg.direct_loss(scales[0] * scores, scales[1] * true_scores, oracle, eps, key=key)

    train = jax.jit(functools.partial(paths.train_model, compute_loss))
    compute_cost = jax.jit(lambda scores: (solver(scores) * costs[split:]).sum())

    def evaluate(scaled: str, scale: float, seed: int) -> float:
        scales = (scale, 1.0) if scaled == "scores" else (1.0, scale)
        weights = train((features[:split], costs[:split]), 0.03, scales, jax.random.key(seed))
        return (
            np.divide(compute_cost(-features[split:] @ weights), compute_cost(-costs[split:])) - 1
        )

    return lambda scaled: _summarize_scales(functools.partial(evaluate, scaled))


def generate_rows(config: Config) -> Iterator[Row]:
    for eps in "auto", -3.0:
        labels = {"task": "Digits, accuracy", "scaled": "scores", "eps": str(eps)}
        if config.is_selected(*labels.values()):
            targets = dict.fromkeys(SCALES, at_least(0.975 if eps == "auto" else None))
            yield labels | _measure_digits(eps) | {"targets": targets}
    for eps in "auto", -10.0:
        measure = _make_path_benchmark(config, eps)
        for scaled in "scores", "costs":
            labels = {"task": "Shortest paths, regret", "scaled": scaled, "eps": str(eps)}
            if config.is_selected(*labels.values()):
                targets = dict.fromkeys(SCALES, at_most(0.078 if eps == "auto" else None))
                yield labels | measure(scaled) | {"targets": targets}
