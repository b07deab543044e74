"""The default direct loss against tuned surrogate losses, on six metrics."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from benchmarks.harness.sections import Config, Row, at_least
from benchmarks.quality import _metric_tasks as tasks
from benchmarks.quality._training import summarize_seeds

DATA_FILES = tasks.TREEBANK_FILES
KEY_FIELDS = ("task", "surrogate")
COLUMNS = {
    "Task": "{task}",
    "Default direct loss": "{direct:.3f} ± {direct_std:.3f}",
    "Surrogate": "{surrogate}",
    "Tuned surrogate": "{baseline:.3f} ± {baseline_std:.3f}",
    "Lead of the direct loss": "{lead:+.3f} ± {lead_std:.3f}",
}
SEEDS, TUNING_SEEDS = range(5), range(2)
LEARNING_RATES = (0.01, 0.03, 0.1, 0.3)


def _compute_test_metrics(task: tasks.Task, loss: tasks.Loss, config: Config) -> np.ndarray:
    """Select the learning rate and the loss's setting on validation data, and test each seed."""
    train, apply_model = (
        jax.jit(functools.partial(tasks.train_model, task, loss)),
        jax.jit(task.apply_model),
    )
    get_params = functools.cache(lambda seed, *x: train(task.make_splits(seed)[0], *x, seed))

    def evaluate(split: int, seeds: range, setting: tuple) -> np.ndarray:
        metrics = []
        for seed in seeds:
            inputs, targets = task.make_splits(seed)[split]
            scores = np.asarray(apply_model(get_params(seed, *setting), inputs))
            metrics.append(task.evaluate(scores, targets))
        return np.array(metrics)

    grid = list(itertools.product(LEARNING_RATES, loss.settings))[: 1 if config.is_small else None]
    select = max if task.is_maximized else min
    return evaluate(2, SEEDS, select(grid, key=lambda x: evaluate(1, TUNING_SEEDS, x).mean()))


def generate_rows(config: Config) -> Iterator[Row]:
    factories: dict[str, Callable[[], tasks.Task]] = {
        "Graded ranking, NDCG@10": tasks.make_ranking_task,
        "Retrieval, mean AP": tasks.make_retrieval_task,
        "Long-tailed classes, macro-F1": tasks.make_macro_f1_task,
        "Rare class, AP": tasks.make_rare_class_task,
        "8-neighbor grid, regret": tasks.make_grid_task,
        "Parsing, attachment accuracy": lambda: tasks.make_parsing_task(config.data_directory),
    }
    for name in filter(config.is_selected, factories):
        task = factories[name]()
        task = task._replace(make_splits=functools.cache(task.make_splits))
        metrics = {k: _compute_test_metrics(task, loss, config) for k, loss in task.losses.items()}
        direct = metrics.pop("direct")
        for surrogate, baseline in metrics.items():
            lead = direct - baseline if task.is_maximized else baseline - direct
            yield {
                "task": name,
                "surrogate": surrogate,
                **summarize_seeds("direct", direct),
                **summarize_seeds("baseline", baseline),
                **summarize_seeds("lead", lead),
                "targets": {"lead": at_least(-lead.std(ddof=1))},
            }
