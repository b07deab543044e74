"""Penalized least squares against CVXPY: the worst case of three optimizers and three seeds."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness.sections import Config, Row, at_least, at_most
from tests.penalties.problems import OPTIMIZERS, PROBLEMS, measure

COLUMNS = {
    "Problem": "{problem}",
    "Gap, exact gradients": "{exact_gap:.0e}",
    "Zeros, exact gradients": "{exact_zeros:.0%}",
    "Non-zeros, exact gradients": "{exact_support:.0%}",
    "Gap, minibatches": "{noisy_gap:.0e}",
    "Zeros, minibatches": "{noisy_zeros:.0%}",
}


def generate_rows(config: Config) -> Iterator[Row]:
    optimizers = ["Adam"] if config.is_small else OPTIMIZERS
    for name in filter(config.is_selected, PROBLEMS):
        gaps, zeros, support = np.concatenate([measure(name, o, [5, 6, 7]) for o in optimizers], -1)
        yield {
            "problem": name,
            "exact_gap": abs(gaps[0]).max(),
            "exact_zeros": zeros[0].min(),
            "exact_support": support[0].min(),
            "noisy_gap": gaps[1].max(),
            "noisy_zeros": zeros[1].min(),
            "targets": {
                "exact_gap": at_most(1e-4),
                "noisy_gap": at_most(5e-3),
                "noisy_zeros": at_least(0.9),
            },
        }
