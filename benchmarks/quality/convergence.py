"""Final over initial optimality gap, as the maximum over 7 optimizers and 12 quadratics."""

import functools
from collections.abc import Iterator

import numpy as np
import optax

import projgrad as pg
from benchmarks.harness import reference_projections as reference
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.quality._quadratics import OPTIMIZERS, Quadratics
from projgrad import sets

COLUMNS = {
    "Set": "{set}",
    "Exact gradients": "{exact_gap:.0e}",
    "Noisy gradients": "{noisy_gap:.0e}",
    "Adam, then projection": "{baseline_gap:.0e}",
}
CORE_SETS = {
    "NonNegative": (sets.NonNegative(), lambda x: np.maximum(x, 0)),
    "Box": (sets.Box(-0.2, 0.3), lambda x: np.clip(x, -0.2, 0.3)),
    "L2Ball": (sets.L2Ball(1.1), lambda x: reference.project_l2_ball(x, 1.1)),
    "L2Ball, per unit": (sets.L2Ball(0.7, per=-1), lambda x: reference.project_l2_ball(x, 0.7, 0)),
    "L2Ball, with a center": (
        sets.L2Ball(center=0.25),
        lambda x: 0.25 + reference.project_l2_ball(x - 0.25),
    ),
    "L1Ball": (sets.L1Ball(2.0), lambda x: reference.project_l1_ball(x, 2.0)),
    "L1Ball, with a center": (
        sets.L1Ball(center=0.25),
        lambda x: 0.25 + reference.project_l1_ball(x - 0.25),
    ),
    "L2Sphere": (sets.L2Sphere(), reference.project_l2_sphere),
    "Simplex": (sets.Simplex(), reference.project_simplex),
    "Simplex, rows": (sets.Simplex(2.0, axis=1), lambda x: reference.project_simplex(x, 2.0, 1)),
    "Stiefel": (sets.Stiefel(), reference.project_stiefel),
}


def chain_with_projection(
    optimizer: optax.GradientTransformation, constraints: pg.Constraints
) -> optax.GradientTransformation:
    return optax.chain(optimizer, pg.project_onto(constraints))


def generate_rows(config: Config) -> Iterator[Row]:
    problems = Quadratics.sample(seed=1, problem_count=12)
    optimizers = ["adam"] if config.is_small else OPTIMIZERS
    for name, (constraint_set, project) in CORE_SETS.items():
        if not config.is_selected(name):
            continue
        wrap_optimizer = functools.partial(pg.constrain, constraints=constraint_set)
        wrap_baseline = functools.partial(chain_with_projection, constraints=constraint_set)
        gaps = [problems.compute_relative_gaps(wrap_optimizer, tx, project) for tx in optimizers]
        exact_gap, noisy_gap = np.max(gaps, axis=0)
        yield {
            "set": name,
            "exact_gap": exact_gap,
            "noisy_gap": noisy_gap,
            "baseline_gap": problems.compute_relative_gaps(wrap_baseline, "adam", project)[0],
            "targets": {"exact_gap": at_most(1e-5), "noisy_gap": at_most(5e-3)},
        }
