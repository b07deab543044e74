"""An Adam step on 2.1 million parameters, with the constraint active."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.harness.timing import StepRunner, assert_trees_close, time_steps
from benchmarks.speed._adam_step import STEP_CASES, apply_step, make_optimizers

COLUMNS = {
    "Constraint": "{constraint}",
    "Adam": "{baseline_seconds:duration}",
    "Peer": "{peer_ratio:ratio}",
    "project_onto": "{project_onto_ratio:ratio}",
    "constrain": "{constrain_ratio:ratio}",
    "Compile (s)": (
        "{baseline_compile_seconds:.1f} / {project_onto_compile_seconds:.1f} / "
        "{constrain_compile_seconds:.1f}"
    ),
}

SHAPE, LEAF_COUNT = (2048, 256), 4
TARGETS = {"Box": 1.3, "L2Ball": 1.3, "Simplex": 2.5, "L1Ball": 2.5}
CONSTRAIN_TARGETS = {"Box": 1.5, "L2Ball": 2.0, "Simplex": 3.5, "L1Ball": 3.5}
"""The times of `project_onto` and of `constrain`, in bare Adam steps."""


def generate_rows(config: Config) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    infeasible, *noise = rng.normal(size=(4, LEAF_COUNT, *SHAPE)).astype(np.float32)
    # The negative gradients point out of each set, which keeps the constraint active.
    gradients = [list(jnp.asarray(sample - infeasible)) for sample in noise]
    for name, (constraints, peer) in STEP_CASES.items():
        if not config.is_selected(name):
            continue
        params, optimizers = pg.project(list(infeasible), constraints), make_optimizers(constraints)
        variants = [*((tx, list) for tx in optimizers.values()), (optimizers["Adam"], peer)]
        runners = adam_runner, project_onto_runner, constrain_runner, peer_runner = [
            StepRunner(
                functools.partial(apply_step, tx, project_fn=project_fn),
                (params, tx.init(params)),
                gradients,
            )
            for tx, project_fn in variants
        ]
        assert_trees_close(project_onto_runner()[0], peer_runner()[0], 1e-4)
        baseline_seconds, project_onto_seconds, constrain_seconds, peer_seconds = time_steps(
            *runners
        )
        assert_trees_close(pg.violation(constrain_runner()[0], constraints), 0, 1e-5)
        target = TARGETS.get(name.split(",")[0])
        yield {
            "constraint": name,
            "baseline_seconds": baseline_seconds,
            "peer_ratio": peer_seconds / baseline_seconds,
            "project_onto_seconds": project_onto_seconds,
            "project_onto_ratio": project_onto_seconds / baseline_seconds,
            "constrain_seconds": constrain_seconds,
            "constrain_ratio": constrain_seconds / baseline_seconds,
            "baseline_compile_seconds": adam_runner.compile_seconds,
            "project_onto_compile_seconds": project_onto_runner.compile_seconds,
            "constrain_compile_seconds": constrain_runner.compile_seconds,
            "targets": {
                "project_onto_ratio": at_most(target),
                "constrain_ratio": at_most(CONSTRAIN_TARGETS.get(name.split(",")[0])),
            },
        }
