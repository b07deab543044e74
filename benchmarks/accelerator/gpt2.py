"""A whole train step of GPT-2 small on 16,000 tokens, with bfloat16 activations."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

import projgrad as pg
from benchmarks.accelerator.adam_steps import SETS, compute_distance_to_set
from benchmarks.harness.cases import Case, sample_normal
from benchmarks.harness.sections import Config
from benchmarks.speed._adam_step import LEARNING_RATE, apply_step

HEAD_SIZE = 64


class Dimensions(NamedTuple):
    layer_count: int = 12
    width: int = 768
    vocabulary_size: int = 50_304
    batch_size: int = 16
    length: int = 1000


def _init_params(dimensions: Dimensions) -> dict:
    """Return float32 parameters. The 4 matrices of each block are named `kernel`."""
    width = dimensions.width
    shapes = {
        "qkv": (width, 3 * width),
        "attention_output": (width, width),
        "mlp_input": (width, 4 * width),
        "mlp_output": (4 * width, width),
    }

    def init_norm() -> dict:
        return {"scale": jnp.ones(width), "bias": jnp.zeros(width)}

    def init_block(layer: int) -> dict:
        return {"attention_norm": init_norm(), "mlp_norm": init_norm()} | {
            name: {"kernel": 0.02 * sample_normal(shape, seed), "bias": jnp.zeros(shape[1])}
            for seed, (name, shape) in enumerate(shapes.items(), start=2 + 4 * layer)
        }

    return {
        "token_embedding": 0.02 * sample_normal((dimensions.vocabulary_size, width), 0),
        "position_embedding": 0.02 * sample_normal((dimensions.length, width), 1),
        "blocks": [init_block(layer) for layer in range(dimensions.layer_count)],
        "output_norm": init_norm(),
    }


def _apply_dense(params: dict, x: Array) -> Array:
    return x @ params["kernel"] + params["bias"]


def _apply_layer_norm(params: dict, x: Array) -> Array:
    normalized = jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)
    return normalized * params["scale"] + params["bias"]


def _compute_loss(loss_fn: Callable, params: dict, tokens: Array) -> Array:
    params = optax.tree.cast(params, jnp.bfloat16)
    x = params["token_embedding"][tokens[:, :-1]] + params["position_embedding"]
    for block in params["blocks"]:
        qkv = _apply_dense(block["qkv"], _apply_layer_norm(block["attention_norm"], x))
        heads = jnp.split(qkv.reshape(*x.shape[:2], -1, HEAD_SIZE), 3, axis=2)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += _apply_dense(block["attention_output"], attended.reshape(x.shape))
        hidden = _apply_dense(block["mlp_input"], _apply_layer_norm(block["mlp_norm"], x))
        x += _apply_dense(block["mlp_output"], jax.nn.gelu(hidden))
    logits = _apply_layer_norm(params["output_norm"], x) @ params["token_embedding"].T
    return loss_fn(logits.astype(jnp.float32), tokens[:, 1:]).mean()


def _make_case(
    dimensions: Dimensions,
    name: str,
    tx: optax.GradientTransformation,
    loss_fn: Callable = optax.softmax_cross_entropy_with_integer_labels,
    reference_fn: Callable | None = None,
) -> Case:
    def train_step(carry: tuple, tokens: Array) -> tuple:
        return apply_step(tx, carry, jax.grad(_compute_loss, 1)(loss_fn, carry[0], tokens))

    def make_arguments() -> tuple:
        params, shape = _init_params(dimensions), (4, dimensions.batch_size, dimensions.length + 1)
        batches = jax.random.randint(jax.random.key(0), shape, 0, dimensions.vocabulary_size)
        return (params, tx.init(params)), list(batches)

    def compute_error(carry: tuple) -> float:
        return compute_distance_to_set(reference_fn, carry[0]["blocks"][0]["qkv"]["kernel"])

    return Case(
        "GPT-2 train step",
        name,
        train_step,
        make_arguments,
        is_step=True,
        compute_error=compute_error if reference_fn else None,
    )


def generate_cases(config: Config) -> Iterator[Case]:
    dimensions = Dimensions(1, 64, 100, 2, 8) if config.is_small else Dimensions()
    make_case, adam = functools.partial(_make_case, dimensions), optax.adam(LEARNING_RATE)
    yield make_case("Adam", adam)
    for name in "L2Ball per unit", "Stiefel", "SpectralBall":
        constraint_set, reference_fn = SETS[name]
        tx = pg.constrain(adam, {"kernel": constraint_set})
        yield make_case(f"{name}, constrain", tx, reference_fn=reference_fn)
    direct_loss = functools.partial(pg.direct_loss, oracle=pg.oracles.Multiclass(), eps=-3.0)
    yield make_case("Multiclass, direct_loss", adam, direct_loss)
