"""The value and gradient of list losses, against an argsort and Rax's smoothed AP loss."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import rax
from jax import Array
from sklearn.metrics import average_precision_score

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.harness.timing import assert_trees_close, time_interleaved

KEY_FIELDS = ("lists", "loss")
COLUMNS = {
    "Lists": "{lists}",
    "Loss": "{loss}",
    "Time": "{seconds:duration}",
    "Argsorts": "{argsort_ratio:.3g}",
    "Speedup over Rax": "{speedup:ratio}",
    "Compile (s)": "{compile_seconds:.2f}",
}

AP = pg.oracles.AveragePrecision()
LOSSES = {
    "AP, eps = 1": functools.partial(pg.direct_loss, oracle=AP, eps=1.0),
    "AP, eps = -1": functools.partial(pg.direct_loss, oracle=AP, eps=-1.0),
    "NDCG, eps = 1": functools.partial(pg.direct_loss, oracle=pg.oracles.NDCG(), eps=1.0),
    "F1, no noise": functools.partial(
        pg.direct_loss, oracle=pg.oracles.F1(), eps=-100.0, noise=pg.noise.Off()
    ),
    "`ap_loss`": pg.ap_loss,
    # Equivalent to `rax.approx_t12n(rax.ap_metric)`, which fails on current JAX.
    "Rax": functools.partial(
        rax.ap_metric,
        rank_fn=rax.utils.approx_ranks,
        cutoff_fn=rax.utils.approx_cutoff,
        reduce_fn=None,
    ),
}
CASES = {
    # List count, length, positive fraction, minimum valid fraction, and losses to skip.
    "1,000 among 101,000": (1, 101_000, 1 / 101, 1, ("AP, eps = -1", "Rax")),
    "256 padded lists of 100": (256, 100, 0.15, 0.5, ()),
    "7 padded lists of 1,500, half positive": (7, 1500, 0.5, 0.8, ()),
}


def _compute_value_and_grad(
    loss_fn: Callable, scores: Array, labels: Array, is_valid: Array
) -> tuple[Array, Array]:
    value, pullback = jax.vjp(lambda s: loss_fn(s, labels, where=is_valid), scores)
    return value, pullback(jnp.ones_like(value))[0]


def generate_rows(config: Config) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for case, (list_count, length, positive_fraction, valid_fraction, skipped) in CASES.items():
        sorted_labels = np.arange(length) < round(positive_fraction * length)
        labels = rng.permuted(np.tile(sorted_labels, (list_count, 1)), axis=1)
        scores = np.float32(rng.normal(size=labels.shape) + labels)
        is_valid = np.arange(length) < rng.uniform(valid_fraction, 1, (list_count, 1)) * length
        data = tuple(jnp.asarray(x, x.dtype) for x in (scores, np.float32(labels), is_valid))
        names = [name for name in LOSSES if name not in skipped and config.is_selected(case, name)]
        if not names:
            continue
        candidates = [
            (functools.partial(_compute_value_and_grad, LOSSES[name]), data) for name in names
        ]
        argsort_timing, *loss_timings = time_interleaved((jnp.argsort, data[:1]), *candidates)
        timings = dict(zip(names, loss_timings, strict=True))
        expected_ap = average_precision_score(labels[0, is_valid[0]], scores[0, is_valid[0]])
        for name, timing in timings.items():
            is_ap = name.startswith("AP")
            if is_ap:
                assert_trees_close(1 - timing.result[0][0], expected_ap, 1e-5)
            yield {
                "lists": case,
                "loss": name,
                "seconds": timing.seconds,
                "baseline_seconds": argsort_timing.seconds,
                "argsort_ratio": timing.seconds / argsort_timing.seconds,
                "speedup": timings["Rax"].seconds / timing.seconds if "Rax" in timings else None,
                "compile_seconds": timing.compile_seconds,
                "targets": {"argsort_ratio": at_most(3 if list_count == 1 and is_ap else None)},
            }
