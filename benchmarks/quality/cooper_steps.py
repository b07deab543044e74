"""Full-batch steps until a bound stays met, against Cooper. It needs `cooper-optim` and PyTorch."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.quality import _output_tasks as tasks

IS_SLOW = True
COLUMNS = {
    "Task": "{task}",
    "Lagrangian": "{step_count:.0f}",
    "Cooper, tuned ascent": "{ascent_step_count:.0f}",
    "Cooper, tuned PI": "{tuned_step_count:.0f}",
    "Cooper, median setting": "{median_step_count:.0f}",
}
STEP_COUNT = 600
GAINS = np.array(list(itertools.product([0.1, 0.3, 1.0, 3.0], [0.0, 30.0])), np.float32)
"""Cooper's integral gain, and its proportional gain relative to that. 0 is gradient ascent."""


def train_cooper(name: str, step_count: int) -> np.ndarray:
    """Train every setting and seed as one batch. Return the values, `[setting, seed, step]`."""
    import cooper
    import torch
    from torch.nn import functional

    torch.set_num_threads(1)
    task, shape = tasks.TASKS[name], (len(GAINS), tasks.SEED_COUNT)
    images, labels, groups = map(torch.tensor, tasks.load_splits()[0])
    params = {
        key: torch.tensor(np.broadcast_to(value, shape + value.shape).copy(), requires_grad=True)
        for key, value in tasks.init_params(name).items()
    }
    is_target, history = task.lower == task.upper, []
    sides = [(1, task.upper)] + [(-1, task.lower)] * (name == tasks.GAP)

    def compute_outputs() -> tuple[Any, Any]:
        hidden = torch.einsum("snd,gsdh->gshn", images, params["w"]) + params["b"][..., None]
        scores = hidden[:, :, 0]
        if is_target:
            hidden = hidden.sigmoid()
            scores = (hidden * params["v"][..., None]).sum(2) + params["c"][..., None]
        loss = (functional.softplus(scores) - labels * scores).mean(-1)
        if is_target:
            return loss, hidden.mean((2, 3))
        # The exact predictions, with the gradient that `direct_loss` gives.
        surrogate = (functional.softplus(scores + 1) - functional.softplus(scores - 1)) / 2
        predictions = (scores > 0) + (surrogate - surrogate.detach())
        mask = groups if name == tasks.GAP else labels
        first, second = ((predictions * m).sum(-1) / m.sum(-1) for m in (mask, 1 - mask))
        return (loss, first - second) if name == tasks.GAP else (-first, second)

    class Problem(cooper.ConstrainedMinimizationProblem):
        def __init__(self) -> None:
            super().__init__()
            self.constraint = cooper.Constraint(
                cooper.ConstraintType.EQUALITY if is_target else cooper.ConstraintType.INEQUALITY,
                cooper.formulations.Lagrangian,
                cooper.multipliers.DenseMultiplier(
                    num_constraints=len(sides) * shape[0] * shape[1]
                ),
            )

        def compute_cmp_state(self) -> Any:
            loss, value = compute_outputs()
            history.append(value.detach().numpy())
            violation = torch.cat([sign * (value.flatten() - bound) for sign, bound in sides])
            observed = {self.constraint: cooper.ConstraintState(violation=violation)}
            return cooper.CMPState(loss=loss.sum(), observed_constraints=observed)

    problem, adam = Problem(), torch.optim.Adam(params.values(), tasks.LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, step_count)
    integral, ratio = torch.tensor(np.tile(GAINS.repeat(shape[1], 0).T, len(sides)))
    dual = cooper.optim.nuPI(
        problem.dual_parameters(), 1.0, Kp=integral * ratio, Ki=integral, maximize=True
    )
    optimizer = cooper.optim.AlternatingDualPrimalOptimizer(problem, adam, dual)
    for _ in range(step_count):
        optimizer.roll()
        schedule.step()
    return np.stack(history, -1)


def count_steps(name: str, values: np.ndarray) -> np.ndarray:
    """Return the median over seeds of the last step whose violation exceeds the tolerance."""
    is_violated = tasks.TASKS[name].compute_violation(values) > tasks.TOLERANCE
    return np.median((is_violated * np.arange(1, values.shape[-1] + 1)).max(-1), axis=-1)


def generate_rows(config: Config) -> Iterator[Row]:
    step_count = 20 if config.is_small else STEP_COUNT
    for name in filter(config.is_selected, tasks.TASKS):
        train = functools.partial(tasks.train, name, step_count=step_count, batch_size=None)
        values = np.asarray(jax.jit(jax.vmap(train))(tasks.load_splits()[0])[1])
        peer_counts = count_steps(name, train_cooper(name, step_count))
        yield {
            "task": name,
            "step_count": count_steps(name, values),
            "ascent_step_count": peer_counts[GAINS[:, 1] == 0].min(),
            "tuned_step_count": peer_counts.min(),
            "tuned_gains": str(GAINS[peer_counts.argmin()]),
            "median_step_count": np.median(peer_counts),
            "targets": {"step_count": at_most(peer_counts.min() / 2)},
        }
