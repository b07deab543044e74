"""A train step of two small Flax models, relative to bare Adam with cross-entropy."""

import functools
from collections.abc import Callable, Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_most
from benchmarks.harness.timing import StepRunner, time_steps
from benchmarks.speed._adam_step import apply_step

COLUMNS = {
    "Model": "{model}",
    "Parameters": "{parameter_count:,}",
    "Step": "{baseline_seconds:duration}",
    "constrain": "{constrain_ratio:.2f}x",
    "direct_loss": "{direct_loss_ratio:.2f}x",
    "Compile (s)": (
        "{baseline_compile_seconds:.1f} / {constrain_compile_seconds:.1f} / "
        "{direct_loss_compile_seconds:.1f}"
    ),
}


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in 32, 64:
            x = nn.avg_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(256)(x.reshape(len(x), -1))))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        x = nn.Embed(1000, 128)(tokens)
        for _ in range(4):
            x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
        return nn.Dense(1000)(nn.LayerNorm()(x))


def _apply_train_step(
    model: nn.Module,
    loss_fn: Callable,
    tx: optax.GradientTransformation,
    carry: tuple,
    batch: tuple,
) -> tuple:
    x, labels = batch
    gradient = jax.grad(lambda p: loss_fn(model.apply(p, x), labels).mean())(carry[0])
    return apply_step(tx, carry, gradient)


def generate_rows(config: Config) -> Iterator[Row]:
    key, adam = jax.random.key(0), optax.adam(1e-4)
    tokens = jax.random.randint(key, (16, 65), 0, 1000)
    images = jax.random.normal(key, (64, 28, 28, 1)), jnp.arange(64) % 10
    # Initial unit norms are near 1, so a radius of 0.5 makes every constraint active.
    rules = {"kernel": pg.sets.L2Ball(0.5, per=-1)}
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    direct_loss = functools.partial(pg.direct_loss, oracle=pg.oracles.Multiclass(), eps=-3.0)
    variants = {
        "baseline": (cross_entropy, adam),
        "constrain": (cross_entropy, pg.constrain(adam, rules)),
        "direct_loss": (direct_loss, adam),
    }
    for name, model, batch in (
        ("CNN, 64 images of 28x28", Convolutional(), images),
        ("Transformer, 16x64 tokens", Transformer(), (tokens[:, :-1], tokens[:, 1:])),
    ):
        if not config.is_selected(name):
            continue
        params = pg.project(model.init(key, batch[0]), rules)
        runners = [
            StepRunner(
                functools.partial(_apply_train_step, model, loss_fn, tx),
                (params, tx.init(params)),
                [batch],
            )
            for loss_fn, tx in variants.values()
        ]
        row = {"model": name, "parameter_count": optax.tree.size(params)}
        for variant, runner, seconds in zip(variants, runners, time_steps(*runners), strict=True):
            row[f"{variant}_seconds"] = seconds
            row[f"{variant}_ratio"] = seconds / row["baseline_seconds"]
            row[f"{variant}_compile_seconds"] = runner.compile_seconds
        yield row | {
            "targets": {"constrain_ratio": at_most(1.1), "direct_loss_ratio": at_most(1.1)}
        }
