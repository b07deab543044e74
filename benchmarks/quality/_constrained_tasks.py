"""Minibatch training tasks with constraints, each with its usual reparametrization."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits

import projgrad as pg
from projgrad import sets

STEP_COUNT = 500
WIDTH, CONTEXT_LENGTH, HEAD_COUNT, ALPHABET_SIZE = 32, 32, 2, 64


class Model(NamedTuple):
    init: Callable[[Array], dict]
    compute_loss: Callable[[dict, Any], Array]
    splits: tuple[np.ndarray, np.ndarray, np.ndarray]
    """Training, validation and test examples, along the first axis."""
    batch_size: int


class Task(NamedTuple):
    name: str
    model: Model
    make_set: Callable[[Array], sets.Set]
    """Maps the step to the set of each leaf under the key `constrained`."""
    reparametrize: Callable[[Array, Array], Array]
    """Maps an unconstrained leaf and the step to a feasible leaf."""
    invert: Callable[[Array], Array] = lambda leaf: leaf
    optimizers: tuple[str, ...] = ("AdamW", "Muon")


def _normalize(w: Array, min_norm: float = 1e-12, axis: int = 0) -> Array:
    return w / jnp.maximum(jnp.linalg.norm(w, axis=axis, keepdims=True), min_norm)


def _read_sentences(path: Path) -> str:
    lines = path.read_text(encoding="utf-8").lower().splitlines()
    return " ".join(line.removeprefix("# text = ") for line in lines if line.startswith("# text ="))


def _encode_windows(texts: list[Any], vocabulary_size: int, length: int) -> tuple:
    """Split the first text into training and validation windows, and test on the second."""
    tokens, counts = np.unique(list(texts[0]), return_counts=True)
    codes = {
        token: i + 1 for i, token in enumerate(tokens[np.argsort(-counts)][: vocabulary_size - 1])
    }
    first, test = (np.array([codes.get(token, 0) for token in text], np.int32) for text in texts)
    train, validation = np.split(first, [int(0.9 * len(first))])
    slide = np.lib.stride_tricks.sliding_window_view
    stride = max(length - 1, 1)
    return (
        slide(train, length),
        slide(validation, length)[::stride],
        slide(test, length)[::stride][::4],
    )


def _sample_kernels(key: Array, **shapes: tuple[int, int]) -> dict:
    pairs = zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True)
    return {name: jax.random.normal(k, shape) / shape[0] ** 0.5 for (name, shape), k in pairs}


def _init_transformer(key: Array) -> dict:
    block_key, key = jax.random.split(key)
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "output": (WIDTH, WIDTH)}
    shapes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    return {"constrained": _sample_kernels(block_key, **shapes)} | _sample_kernels(
        key,
        tokens=(ALPHABET_SIZE, WIDTH),
        positions=(CONTEXT_LENGTH, WIDTH),
        head=(WIDTH, ALPHABET_SIZE),
    )


def _compute_transformer_loss(params: dict, windows: Array) -> Array:
    block, x = params["constrained"], params["tokens"][windows[:, :-1]] + params["positions"]
    qkv = (jax.nn.standardize(x) @ block["qkv"]).reshape(*x.shape[:2], 3 * HEAD_COUNT, -1)
    attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, 2), is_causal=True)
    x += attended.reshape(x.shape) @ block["output"]
    x += jax.nn.relu(jax.nn.standardize(x) @ block["up"]) @ block["down"]
    logits = jax.nn.standardize(x) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def _orthonormalize(w: Array, step: Array) -> Array:
    if w.shape[0] < w.shape[1]:
        return _orthonormalize(w.T, step).T
    q, r = jnp.linalg.qr(w)
    return q * jnp.sign(r.diagonal())


def _normalize_spectrum(w: Array, step: Array) -> Array:
    tall = w.T if w.shape[0] < w.shape[1] else w
    vector = jnp.linalg.eigh(jax.lax.stop_gradient(tall.T @ tall))[1][:, -1]
    return w / jnp.maximum(jnp.linalg.norm(tall @ vector) / 1.5, 1)


def _generate_transformer_tasks(texts: list[str]) -> Iterator[Task]:
    splits = _encode_windows(texts, ALPHABET_SIZE, CONTEXT_LENGTH + 1)
    model = Model(_init_transformer, _compute_transformer_loss, splits, 16)
    density = optax.polynomial_schedule(1.0, 0.2, 3, STEP_COUNT // 2, STEP_COUNT // 10)
    constraints = {
        "unit norm": (lambda _: sets.L2Sphere(per=-1), lambda w, _: _normalize(w)),
        "max-norm": (lambda _: sets.L2Ball(1.0, per=-1), lambda w, _: _normalize(w, 1.0)),
        "spectral cap": (lambda _: sets.SpectralBall(1.5), _normalize_spectrum),
        "Stiefel": (lambda _: sets.Stiefel(), _orthonormalize),
        "gradual pruning": (lambda step: sets.Sparse(fraction=density(step)), None),
        "2:4": (
            lambda step: sets.NMSparse(jnp.where(step < STEP_COUNT // 5, 4, 2), 4, axis=0),
            None,
        ),
    }
    for name, (make_set, reparametrize) in constraints.items():

        def mask_straight_through(w: Array, step: Array, make_set: Callable = make_set) -> Array:
            return w + jax.lax.stop_gradient(pg.project(w, make_set(step)) - w)

        yield Task(f"Transformer, {name}", model, make_set, reparametrize or mask_straight_through)


def _make_embedding_task(texts: list[str]) -> Task:
    """A bigram model of words, in which a batch has a gradient for few rows of the table."""

    def init(key: Array) -> dict:
        return _sample_kernels(key, constrained=(512, 16), head=(16, 512)) | {
            "bias": jnp.zeros(512)
        }

    def compute_loss(params: dict, pairs: Array) -> Array:
        logits = params["constrained"][pairs[:, 0]] @ params["head"] + params["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, pairs[:, 1]).mean()

    model = Model(init, compute_loss, _encode_windows([text.split() for text in texts], 512, 2), 64)
    ball = sets.L2Ball(0.5, per=0)
    return Task(
        "Sparse embeddings, max-norm", model, lambda _: ball, lambda w, _: _normalize(w, 0.5, 1) / 2
    )


def _split_randomly(examples: np.ndarray) -> Any:
    shuffled = np.random.default_rng(0).permutation(examples)
    return tuple(np.split(shuffled, [int(f * len(examples)) for f in (0.7, 0.85)]))


def _make_nmf_task(images: np.ndarray) -> Task:
    """Non-negative factors of the digits, from minibatches of their pixels."""

    def init(key: Array) -> dict:
        factors = _sample_kernels(key, codes=(len(images), 10), parts=(64, 10))
        return {"constrained": {k: abs(v) * len(v) ** 0.5 / 5 for k, v in factors.items()}}

    def compute_loss(params: dict, indices: Array) -> Array:
        factors, pixels = params["constrained"], jnp.asarray(images).ravel()[indices]
        product = (factors["codes"][indices // 64] * factors["parts"][indices % 64]).sum(1)
        return 64 * jnp.mean((product - pixels) ** 2) / 2

    model = Model(init, compute_loss, _split_randomly(np.arange(images.size, dtype=np.int32)), 1024)
    return Task(
        "NMF",
        model,
        lambda _: sets.NonNegative(),
        lambda w, _: jax.nn.softplus(w),
        lambda w: jnp.log(jnp.expm1(w)),
    )


def _make_autoencoder_task(images: np.ndarray) -> Task:
    def init(key: Array) -> dict:
        return _sample_kernels(key, encoder=(64, 128), constrained=(128, 64)) | {
            "bias": jnp.zeros(128)
        }

    def compute_loss(params: dict, x: Array) -> Array:
        codes = jax.nn.relu(x @ params["encoder"] + params["bias"])
        return (((codes @ params["constrained"] - x) ** 2).sum(1) / 2 + 0.1 * codes.sum(1)).mean()

    model = Model(init, compute_loss, _split_randomly(images - images.mean(0)), 64)
    sphere = sets.L2Sphere(per=0)
    return Task(
        "Sparse autoencoder, unit norm", model, lambda _: sphere, lambda w, _: _normalize(w, axis=1)
    )


def _make_mixture_task() -> Task:
    """The weights of 20 known Gaussians, with true weights that follow Zipf's law."""
    rng, means, weights = np.random.default_rng(0), 2.0 * np.arange(20), 1 / np.arange(1, 21)
    samples = rng.choice(means, 40_000, p=weights / weights.sum()) + rng.normal(size=40_000)

    def compute_loss(params: dict, x: Array) -> Array:
        densities = jax.scipy.stats.norm.pdf(x[:, None], means[None])
        return -jnp.log(densities @ params["constrained"]).mean()

    model = Model(
        lambda _: {"constrained": jnp.full(20, 0.05)}, compute_loss, _split_randomly(samples), 128
    )
    simplex = sets.Simplex(floor=1e-3)
    return Task(
        "Mixture weights",
        model,
        lambda _: simplex,
        lambda w, _: jax.nn.softmax(w),
        jnp.log,
        ("AdamW",),
    )


def generate_tasks(train_path: Path, test_path: Path) -> Iterator[Task]:
    texts, images = (
        [_read_sentences(train_path), _read_sentences(test_path)],
        load_digits().data / 16,
    )
    yield _make_embedding_task(texts)
    yield _make_nmf_task(images.astype(np.float32))
    yield _make_autoencoder_task(images.astype(np.float32))
    yield _make_mixture_task()
    yield from _generate_transformer_tasks(texts)
