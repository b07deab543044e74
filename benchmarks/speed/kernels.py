"""The core projections against `optax.projections`, and Stiefel against an SVD."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from optax import projections

from benchmarks.harness.sections import Config, Row
from benchmarks.harness.timing import (
    PEER_COLUMNS,
    assert_trees_close,
    compare_with_peer,
    format_shape,
    time_interleaved,
)
from benchmarks.speed._adam_step import project_stiefel_by_svd
from projgrad import sets

KEY_FIELDS = ("set", "input")
COLUMNS = {"Set": "{set}", "Input": "{input}", **PEER_COLUMNS}

THRESHOLD_TARGETS = {(10**6,): 30, (1024, 128): 15, (4096, 8): 2, (10,): 1}


def _generate_cases() -> Iterator[tuple[str, str, Callable, Callable, np.ndarray, float | None]]:
    rng = np.random.default_rng(0)
    for set_class, peer, targets in (
        (sets.Simplex, projections.projection_simplex, THRESHOLD_TARGETS),
        (sets.L1Ball, projections.projection_l1_ball, THRESHOLD_TARGETS),
        (sets.L2Ball, projections.projection_l2_ball, dict.fromkeys([(10**6,), (1024, 128)])),
        (sets.L2Sphere, projections.projection_l2_sphere, {(1024, 128): None}),
    ):
        name = set_class.__name__
        for shape, target in targets.items():
            peer_fn = peer if len(shape) == 1 else jax.vmap(peer)
            yield (
                name,
                "normal",
                set_class(axis=-1).project,
                peer_fn,
                rng.normal(size=shape),
                target,
            )
        if targets is THRESHOLD_TARGETS:
            nearly_constant, heavy_tailed = (
                rng.uniform(0, 1e-4, 54321),
                rng.standard_t(2, (777, 333)) / 100,
            )
            yield name, "nearly constant", set_class().project, peer, nearly_constant, None
            project, peer_fn = set_class(per=-1).project, jax.vmap(peer, 1, 1)
            yield name, "heavy tails, `per=-1`", project, peer_fn, heavy_tailed, None
            yield (
                name,
                "heavy tails, `vmap`",
                jax.vmap(set_class().project),
                jax.vmap(peer),
                heavy_tailed,
                None,
            )
    box, x = sets.Box(-1, 1), rng.normal(size=10**6)
    yield "Box", "normal", box.project, lambda x: projections.projection_box(x, -1, 1), x, None
    for shape in (1024, 64), (256, 256), (32, 32):
        x = np.linalg.qr(rng.normal(size=shape)).Q + 1e-3 * rng.normal(size=shape)
        yield (
            "Stiefel",
            "after a step of 1e-3",
            sets.Stiefel().project,
            project_stiefel_by_svd,
            x,
            3,
        )
    yield (
        "Stiefel",
        "normal",
        sets.Stiefel().project,
        project_stiefel_by_svd,
        rng.normal(size=(512, 128)),
        None,
    )


def generate_rows(config: Config) -> Iterator[Row]:
    for name, distribution, project, peer, x, min_speedup in _generate_cases():
        labels = {"set": name, "input": f"{format_shape(x.shape)}, {distribution}"}
        if config.is_selected(*labels.values()):
            arguments = (jnp.asarray(x, jnp.float32),)
            timing, peer_timing = time_interleaved((project, arguments), (peer, arguments))
            assert_trees_close(timing.result, peer_timing.result, 1e-5)
            yield labels | compare_with_peer(timing, peer_timing, min_speedup)
