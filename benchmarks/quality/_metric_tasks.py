"""Small learning tasks, each with its metric, its default direct loss and its usual surrogates."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score, f1_score, ndcg_score

import projgrad as pg
from benchmarks.quality._training import fit_params

TREEBANK_FILES = ("en_ewt-ud-dev.conllu", "en_ewt-ud-test.conllu")


class Loss(NamedTuple):
    compute: Callable[[Array, Any, Array, Any], Array]
    """A function of `(scores, targets, key, setting)`."""
    settings: Sequence[float] = (1.0,)
    """The values of its one hyperparameter. For a direct loss, it multiplies the scores."""


class Task(NamedTuple):
    make_splits: Callable[[int], Sequence[tuple]]
    """From a seed to the `(inputs, targets)` for training, validation and test."""
    init_params: Callable[[Array], Any]
    apply_model: Callable[[Any, Any], Array]
    evaluate: Callable[[np.ndarray, Any], float]
    """The metric of `(scores, targets)`."""
    losses: dict[str, Loss]
    epoch_count: int
    batch_size: int
    is_maximized: bool = True


def train_model(task: Task, loss: Loss, data: tuple, rate: float, setting: Any, seed: int) -> Any:
    """Return the parameters after Adam with cosine decay from the learning rate `rate`."""

    def objective(params: Any, batch: tuple, key: Array) -> Array:
        return loss.compute(task.apply_model(params, batch[0]), batch[1], key, setting).mean()

    step_count = task.epoch_count * (len(data[1]) // task.batch_size)
    tx = optax.adam(optax.cosine_decay_schedule(rate, step_count))
    init_key, key = jax.random.split(jax.random.key(seed))
    sizes = {"epoch_count": task.epoch_count, "batch_size": task.batch_size}
    history = fit_params(objective, task.init_params(init_key), tx, data, key, **sizes)
    return jax.tree.map(lambda x: x[-1], history)


def init_mlp(sizes: Sequence[int], key: Array) -> list[tuple[Array, Array]]:
    values = jax.random.normal(key, (len(sizes), max(sizes), max(sizes)))
    shapes = enumerate(itertools.pairwise(sizes))
    return [(values[i, :m, :n] * (2 / m) ** 0.5, jnp.zeros(n)) for i, (m, n) in shapes]


def apply_mlp(params: Sequence[tuple], x: Array) -> Array:
    for kernel, bias in params[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ params[-1][0] + params[-1][1]


def split_rows(x: np.ndarray, y: np.ndarray, stops: Sequence[int]) -> list[tuple]:
    return list(zip(np.split(x, stops), np.split(y, stops), strict=True))


def _make_direct_loss(oracle: Any) -> Loss:
    return Loss(lambda scores, y, key, scale: pg.direct_loss(scale * scores, y, oracle, key=key))


def _sample_utilities(rng: np.random.Generator, shape: tuple, noise: float) -> tuple:
    """Return 12 normal features of each item, and a noisy nonlinear function of them."""
    x = rng.normal(size=(*shape, 12)).astype(np.float32)
    utility = np.tanh(x @ rng.normal(size=(12, 8)) / 12**0.5 + rng.normal(size=8)) @ rng.normal(
        size=8
    )
    return x, (utility - utility.mean()) / utility.std() + noise * rng.normal(size=shape)


def _split_digits(seed: int, stops: Sequence[int]) -> list[tuple]:
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(x))
    return split_rows(np.float32(x[order] / 16), y[order], stops)


def make_digits_task() -> Task:
    return Task(
        functools.partial(_split_digits, stops=(1347,)),
        functools.partial(init_mlp, (64, *[96] * 5, 10)),
        apply_mlp,
        lambda scores, y: np.mean(scores.argmax(-1) == y),
        {},
        epoch_count=30,
        batch_size=64,
    )


def make_ranking_task() -> Task:
    import rax

    def make_splits(seed: int) -> list[tuple]:
        x, utility = _sample_utilities(np.random.default_rng(seed), (1984, 30), 0.5)
        grades = np.digitize(utility, np.quantile(utility, (0.5, 0.75, 0.9, 0.97)))
        return split_rows(x, np.float32(grades), (384, 984))

    def compute_softmax(scores: Array, y: Array, key: Array, exponent: float) -> Array:
        return rax.softmax_loss(scores, (2**y - 1) ** exponent)

    def compute_lambda(scores: Array, y: Array, key: Array, scale: float) -> Array:
        weights = functools.partial(rax.dcg2_lambdaweight, topn=10, normalize=True)
        return rax.pairwise_logistic_loss(scale * scores, y, lambdaweight_fn=weights)

    return Task(
        make_splits,
        functools.partial(init_mlp, (12, 32, 1)),
        lambda params, x: apply_mlp(params, x)[..., 0],
        lambda scores, y: ndcg_score(2**y - 1, scores, k=10, ignore_ties=True),
        {
            "direct": _make_direct_loss(pg.oracles.NDCG(10)),
            "Rax softmax": Loss(compute_softmax, (0.5, 1.0, 2.0)),
            "Rax lambda": Loss(compute_lambda, (0.3, 1.0, 3.0)),
        },
        epoch_count=25,
        batch_size=32,
    )


def make_retrieval_task() -> Task:
    def compute_similarities(params: Any, x: Array) -> Array:
        embeddings = apply_mlp(params, x)
        embeddings /= jnp.linalg.norm(embeddings, axis=-1, keepdims=True)
        return embeddings @ embeddings.T

    def compute_direct(scores: Array, y: Array, key: Array, scale: float) -> Array:
        oracle, where = pg.oracles.AveragePrecision(), ~jnp.eye(len(y), dtype=bool)
        return pg.direct_loss(scale * scores, y[:, None] == y, oracle, where=where)

    def compute_contrastive(scores: Array, y: Array, key: Array, temperature: float) -> Array:
        where = ~jnp.eye(len(y), dtype=bool)
        is_positive = (y[:, None] == y) & where
        log_probabilities = jax.nn.log_softmax(scores / temperature, where=where)
        return -log_probabilities.sum(-1, where=is_positive) / is_positive.sum(-1).clip(1)

    def evaluate(scores: np.ndarray, y: np.ndarray) -> float:
        np.fill_diagonal(scores := np.array(scores), -np.inf)
        is_positive = (y[:, None] == y[np.argsort(-scores)])[:, :-1]
        precisions = is_positive.cumsum(-1) / np.arange(1, len(y))
        return precisions.mean(-1, where=is_positive).mean()

    return Task(
        functools.partial(_split_digits, stops=(960, 1347)),
        functools.partial(init_mlp, (64, 64, 16)),
        compute_similarities,
        evaluate,
        {
            "direct": Loss(compute_direct),
            "supervised contrastive": Loss(compute_contrastive, (0.05, 0.1, 0.3)),
        },
        epoch_count=25,
        batch_size=64,
    )


def make_macro_f1_task() -> Task:
    frequencies = np.geomspace(1, 0.01, 10) / np.geomspace(1, 0.01, 10).sum()

    def make_splits(seed: int) -> list[tuple]:
        rng = np.random.default_rng(seed)
        y, centers = rng.choice(10, 24_096, p=frequencies), 0.9 * rng.normal(size=(10, 2, 16))
        x = centers[y, rng.integers(2, size=len(y))] + rng.normal(size=(len(y), 16))
        return split_rows(np.float32(x), y, (4096, 12_096))

    def compute_direct(scores: Array, y: Array, key: Array, scale: float) -> Array:
        # A class's margin is positive exactly if that class is the argmax.
        first, second = jnp.split(jax.lax.top_k(scores, 2)[0], 2, axis=-1)
        margins = scale * (scores - jnp.where(scores == first, second, first))
        return pg.direct_loss(margins, jax.nn.one_hot(y, 10), pg.oracles.F1(axis=0), key=key)

    def compute_cross_entropy(scores: Array, y: Array, key: Array, exponent: float) -> Array:
        weights = jnp.asarray(frequencies)[y] ** -exponent
        return weights * optax.softmax_cross_entropy_with_integer_labels(scores, y)

    return Task(
        make_splits,
        functools.partial(init_mlp, (16, 32, 10)),
        apply_mlp,
        lambda scores, y: f1_score(y, scores.argmax(-1), average="macro"),
        {
            "direct": Loss(compute_direct),
            "weighted cross-entropy": Loss(compute_cross_entropy, (0.0, 0.25, 0.5, 1.0)),
        },
        epoch_count=20,
        batch_size=256,
    )


def make_rare_class_task() -> Task:
    def make_splits(seed: int) -> list[tuple]:
        x, utility = _sample_utilities(np.random.default_rng(seed), (68_192,), 0.3)
        return split_rows(x, utility > np.quantile(utility, 0.98), (8192, 28_192))

    def compute_cross_entropy(scores: Array, y: Array, key: Array, weight: float) -> Array:
        return jnp.where(y, weight, 1) * optax.sigmoid_binary_cross_entropy(scores, y)

    return Task(
        make_splits,
        functools.partial(init_mlp, (12, 32, 1)),
        lambda params, x: apply_mlp(params, x)[..., 0],
        lambda scores, y: average_precision_score(y, scores),
        {
            "direct": _make_direct_loss(pg.oracles.AveragePrecision()),
            "weighted cross-entropy": Loss(compute_cross_entropy, (1.0, 7.0, 49.0)),
        },
        epoch_count=20,
        batch_size=512,
    )


def make_grid_task() -> Task:
    solver = pg.solvers.GridPath(neighbors=8)
    oracle, solve = pg.oracles.Regret(solver), jax.jit(lambda scores: solver(scores))

    def make_splits(seed: int) -> list[tuple]:
        """Elmachtoub and Grigas's costs, of degree 4 with noise 0.5, on the cells of a grid."""
        rng = np.random.default_rng(seed)
        x, mixing = rng.normal(size=(2512, 5)), rng.integers(2, size=(5, 64))
        costs = ((x @ mixing / 5**0.5 + 3) ** 4 + 1) / 3.5**4 * rng.uniform(0.5, 1.5, (2512, 64))
        return split_rows(np.float32(x), np.float32(-costs).reshape(-1, 8, 8), (512, 1512))

    def compute_spo(scores: Array, y: Array, key: Array, scale: float) -> Array:
        return pg.structured_hinge_loss(2 * scale * scores, y, oracle)

    return Task(
        make_splits,
        lambda key: [(jnp.zeros((5, 64)), jnp.zeros(64))],
        lambda params, x: -jax.nn.softplus(apply_mlp(params, x)).reshape(-1, 8, 8),
        lambda scores, y: float((solve(scores) * y).sum() / (solve(y) * y).sum() - 1),
        {"direct": _make_direct_loss(oracle), "SPO+": Loss(compute_spo, (0.3, 1.0, 3.0))},
        epoch_count=15,
        batch_size=32,
        is_maximized=False,
    )


_MAX_LENGTH, _TABLE_SIZE = 16, 2**16


def _read_treebank(path: Path, vocabulary: dict) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashed features of each arc, and each word's head, with -1 for padding."""
    import conllu

    sentences = [s.filter(id=lambda i: isinstance(i, int)) for s in conllu.parse(path.read_text())]
    sentences = [sentence for sentence in sentences if 2 <= len(sentence) <= _MAX_LENGTH]
    table = np.zeros((3, len(sentences), _MAX_LENGTH + 1), np.int64)
    table[2] = -1
    for i, sentence in enumerate(sentences):
        for j, token in enumerate(sentence, 1):
            names = token["form"].lower(), token["upos"]
            table[:2, i, j] = [vocabulary.setdefault(name, len(vocabulary) + 1) for name in names]
            table[2, i, j] = token["head"]
    word, tag, positions = *table[:2], np.arange(_MAX_LENGTH + 1)
    before, after = np.roll(tag, 1, -1), np.roll(tag, -1, -1)
    offsets = np.where(positions > 0, positions - positions[1:, None], 0)
    distance, side = offsets.clip(-6, 6), np.sign(offsets)
    templates = [
        ([tag], [tag], distance),
        ([word], [tag], side),
        ([tag], [word], side),
        ([word], [], distance),
        ([tag, after], [tag, before], side),
        ([tag, before], [tag, after], side),
    ]
    features = []
    for seed, (dependent_fields, head_fields, arc_field) in enumerate(templates):
        fields = [x[:, 1:, None] for x in dependent_fields] + [x[:, None] for x in head_fields]
        hashes = functools.reduce(lambda h, x: (h * 1_000_003 + x) % 999_999_937, fields, seed + 1)
        features.append((hashes * 31 + arc_field) % _TABLE_SIZE)
    return np.stack(features, -1).astype(np.int32), np.int32(table[2, :, 1:])


def make_parsing_task(directory: Path) -> Task:
    vocabulary: dict = {}
    (x, y), test = (_read_treebank(directory / name, vocabulary) for name in TREEBANK_FILES)
    solver = pg.solvers.Arborescence()
    oracle, solve = pg.oracles.Hamming(solver), jax.jit(lambda s, mask: solver(s, where=mask))

    def make_splits(seed: int) -> list[tuple]:
        order = np.random.default_rng(seed).permutation(len(x))
        return [*split_rows(x[order], y[order], [len(x) * 4 // 5]), test]

    def compute_direct(scores: Array, y: Array, key: Array, scale: float) -> Array:
        return pg.direct_loss(scale * scores, y, oracle, where=y >= 0, key=key)

    def compute_hinge(scores: Array, y: Array, key: Array, scale: float) -> Array:
        return pg.structured_hinge_loss(scale * scores, y, oracle, where=y >= 0)

    return Task(
        make_splits,
        lambda key: jnp.zeros(_TABLE_SIZE),
        lambda weights, features: weights[features].sum(-1),
        lambda scores, y: np.mean(np.argmax(solve(scores, y >= 0), -1) == y, where=y >= 0),
        {"direct": Loss(compute_direct), "hinge": Loss(compute_hinge, (0.3, 1.0, 3.0))},
        epoch_count=5,
        batch_size=32,
    )
