"""Programs that are compiled ahead of time, to time on an accelerator or to inspect as a plan.

A module of `benchmarks/accelerator` whose name has no leading underscore is a section. It defines
`generate_cases(config)`, which yields `Case`s and allocates no large array. The first case of each
group is the baseline for the others.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.harness.sections import Config


class Case(NamedTuple):
    group: str
    name: str
    function: Callable
    make_arguments: Callable[[], tuple]
    """Returns the arguments of `function`, or `(state, batches)` if `is_step`. It is traceable."""
    is_step: bool = False
    """Whether `function(state, batch)` returns the next state, and donates `state`."""
    compute_error: Callable[..., float] | None = None
    """Maps the result, followed by the arguments unless `is_step`, to an error in float64."""

    @property
    def donate_argnums(self) -> tuple[int, ...]:
        return (0,) if self.is_step else ()

    def get_abstract_arguments(self) -> tuple:
        arguments = jax.eval_shape(self.make_arguments)
        return (arguments[0], arguments[1][0]) if self.is_step else arguments


def select_cases(cases: Iterable[Case], config: Config) -> Iterator[Case]:
    """Yield the cases that `config` selects, each group preceded by its baseline."""
    for _, group in itertools.groupby(cases, operator.attrgetter("group")):
        baseline, *others = group
        selected = [case for case in others if config.is_selected(case.group, case.name)]
        if selected or config.is_selected(baseline.group, baseline.name):
            yield from (baseline, *selected)


def sample_normal(shape: tuple[int, ...], seed: int = 0, dtype: Any = jnp.float32) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)
