"""Peak memory for 100 million parameters, and compile time for 500 leaves, against bare Adam."""

import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.harness.timing import get_peak_bytes, time_compile
from benchmarks.speed._adam_step import STEP_CASES, apply_step, make_optimizers

IS_SLOW = True
COLUMNS = {
    "Constraint": "{constraint}",
    "Extra copies, one leaf": (
        "{project_onto_one_leaf_copies:.2f} / {constrain_one_leaf_copies:.2f}"
    ),
    "Extra copies, 43 leaves": (
        "{project_onto_many_leaves_copies:.2f} / {constrain_many_leaves_copies:.2f}"
    ),
    "Adam's compile time": "{baseline_compile_seconds:.1f} s",
    "Compile time": "{project_onto_compile_ratio:.1f}x / {constrain_compile_ratio:.1f}x",
}
TARGETS = {
    "project_onto_many_leaves_copies": at_most(1),
    "constrain_many_leaves_copies": at_most(2),
    "constrain_compile_ratio": at_most(2),
}


BLOCK_SHAPES = [(1024, 1024)] * 4 + [(1024, 4096), (4096, 1024)]
LARGE_TREES = {"one_leaf": [(10_000, 10_000)], "many_leaves": [(11_700, 1024), *BLOCK_SHAPES * 7]}
SMALL_LEAF_SHAPES = [(64, 64), (64, 64), (64, 256), (256, 64), (8, 64)] * 100


def _compile_step(tx: optax.GradientTransformation, shapes: list[tuple[int, ...]]) -> tuple:
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    carry = params, jax.eval_shape(tx.init, params)
    return time_compile(functools.partial(apply_step, tx), carry, params, donate_argnums=0)


def generate_rows(config: Config) -> Iterator[Row]:
    for name, (constraints, _) in STEP_CASES.items():
        if not config.is_selected(name):
            continue
        optimizers, row = make_optimizers(constraints), {"constraint": name}
        adam = optimizers.pop("Adam")
        for tree, shapes in LARGE_TREES.items():
            baseline_bytes = get_peak_bytes(_compile_step(adam, shapes)[0])
            parameter_bytes = 4 * sum(map(math.prod, shapes))
            for variant, tx in optimizers.items():
                extra_bytes = get_peak_bytes(_compile_step(tx, shapes)[0]) - baseline_bytes
                row[f"{variant}_{tree}_copies"] = extra_bytes / parameter_bytes
        shapes = SMALL_LEAF_SHAPES[:5] if config.is_small else SMALL_LEAF_SHAPES
        row["baseline_compile_seconds"] = baseline_seconds = _compile_step(adam, shapes)[1]
        for variant, tx in optimizers.items():
            row[f"{variant}_compile_seconds"] = seconds = _compile_step(tx, shapes)[1]
            row[f"{variant}_compile_ratio"] = seconds / baseline_seconds
        yield row | {"targets": TARGETS}
