"""A part-of-speech tagger with `Chain()`, against python-crfsuite on the same features."""

import functools
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import conllu
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pycrfsuite
from jax import Array

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_least
from benchmarks.harness.timing import time_call, time_compile
from benchmarks.quality._training import fit_params, make_oracle_losses

DATA_FILES = ("en_ewt-ud-dev.conllu", "en_ewt-ud-test.conllu")
COLUMNS = {
    "Trainer": "{trainer}",
    "Test accuracy": "{accuracy:.2%}",
    "Training (s)": "{seconds:.2f}",
    "Compile (s)": "{compile_seconds:.1f}",
}

MIN_ROW_LENGTH, BATCH_SIZE, EPOCH_COUNT = 96, 8, 10
LOSSES = make_oracle_losses(pg.oracles.Hamming(pg.solvers.Chain()), 3.0)
HYPERPARAMETER_GRID = list(itertools.product((0.1, 0.3, 1.0), (1.0, 3.0, 10.0)))
CRF_GRIDS = {
    "lbfgs": [
        {"c1": c1, "c2": c2, "max_iterations": 100}
        for c1 in (0, 0.03, 0.1)
        for c2 in (0.003, 0.03, 0.3)
    ],
    "ap": [{"max_iterations": epoch_count} for epoch_count in (5, 10, 20, 40)],
}

Sentence = tuple[list[list[str]], list[str]]


def _extract_features(words: list[str], i: int) -> list[str]:
    word, padded = words[i].lower(), ["<", *words, ">"]
    character_classes = (
        "X" if c.isupper() else "x" if c.isalpha() else "9" if c.isdigit() else c for c in words[i]
    )
    shape = "".join(character_class for character_class, _ in itertools.groupby(character_classes))
    previous_word, next_word = padded[i].lower(), padded[i + 2].lower()
    values = [
        "",
        word,
        shape,
        word[:1],
        word[:3],
        word[-1:],
        word[-2:],
        word[-3:],
        previous_word,
        next_word,
        next_word[-2:],
    ]
    return [f"{feature_index}={value}" for feature_index, value in enumerate(values)]


def _read_sentences(file: Path) -> Iterator[Sentence]:
    for sentence in conllu.parse(file.read_text(encoding="utf-8")):
        tokens = [token for token in sentence if isinstance(token["id"], int)]
        words = [token["form"] for token in tokens]
        yield (
            [_extract_features(words, i) for i in range(len(words))],
            [token["upos"] for token in tokens],
        )


def _run_crfsuite(
    algorithm: str, options: dict, train: list[Sentence], test: list[Sentence]
) -> tuple[float, float]:
    trainer, tagger = pycrfsuite.Trainer(algorithm, options, verbose=False), pycrfsuite.Tagger()
    for sentence in train:
        trainer.append(*sentence)
    with tempfile.NamedTemporaryFile() as model:
        _, seconds = time_call(trainer.train, model.name)
        tagger.open(model.name)
        return np.mean(np.concatenate([np.char.equal(tagger.tag(x), y) for x, y in test])), seconds


class _PackedCorpus:
    """Sentences packed into rows. The separator token has its own tag and zero scores."""

    def __init__(self, train: list[Sentence], test: list[Sentence]) -> None:
        names = sorted({name for x, _ in train for token in x for name in token})
        self.index = {name: i for i, name in enumerate(names)}
        self.tags = sorted({tag for _, y in train + test for tag in y})
        self.row_length = max(MIN_ROW_LENGTH, *(len(y) for _, y in train + test))
        self.train, self.test = self._pack(train), self._pack(test)

    def _pack(self, sentences: list[Sentence]) -> tuple[np.ndarray, np.ndarray]:
        rows, unknown_index = [[]], len(self.index)
        separator = [unknown_index] * len(sentences[0][0][0]) + [len(self.tags)]
        for x, y in sentences:
            if len(rows[-1]) + len(y) > self.row_length:
                rows.append([])
            for token, tag in zip(x, y, strict=True):
                rows[-1].append(
                    [self.index.get(name, unknown_index) for name in token] + [self.tags.index(tag)]
                )
            rows[-1].append(separator)
        packed = np.int32(
            [(row + [separator] * self.row_length)[: self.row_length] for row in rows]
        )
        return packed[..., :-1], packed[..., -1]

    def _compute_scores(self, params: tuple, features: Array, tags: Array) -> tuple[tuple, Array]:
        unary = params[0].at[features].get(mode="fill", fill_value=0).sum(-2)
        separator = len(self.tags)
        return (unary, jnp.pad(params[1], (0, 1))), (tags == separator)[..., None] == (
            jnp.arange(separator + 1) == separator
        )

    def train_model(self, name: str, data: tuple, learning_rate: float, scale: float) -> tuple:
        def loss_fn(params: tuple, batch: tuple, key: Array) -> Array:
            scores, is_valid = self._compute_scores(params, *batch)
            return LOSSES[name](
                jax.tree.map(lambda s: scale * s, scores), batch[1], is_valid, key
            ).mean()

        initial_params = (
            jnp.zeros((len(self.index), len(self.tags) + 1)),
            jnp.zeros((len(self.tags),) * 2),
        )
        params_by_epoch = fit_params(
            loss_fn,
            initial_params,
            optax.adagrad(learning_rate, 1e-3),
            data,
            jax.random.key(0),
            epoch_count=EPOCH_COUNT,
            batch_size=BATCH_SIZE,
        )
        return jax.tree.map(lambda x: x.mean(0), params_by_epoch)

    def compute_accuracy(self, params: tuple) -> float:
        scores, is_valid = self._compute_scores(params, *self.test)
        is_correct = pg.solvers.Chain()(scores, where=is_valid)[0].argmax(-1) == self.test[1]
        return float(is_correct.mean(where=self.test[1] < len(self.tags)))


def generate_rows(config: Config) -> Iterator[Row]:
    train, test = (list(_read_sentences(config.data_directory / name)) for name in DATA_FILES)
    if config.is_small:
        train, test = train[:150], test[:50]
    # Every fifth block of 50 sentences is in the validation split.
    tuning_splits = (
        [sentence for i, sentence in enumerate(train) if i // 50 % 5],
        [sentence for i, sentence in enumerate(train) if not i // 50 % 5],
    )
    peer_accuracy = 0.0
    for algorithm, grid in CRF_GRIDS.items():
        name = f"crfsuite, {algorithm}"
        if config.is_selected(name):
            accuracies = [_run_crfsuite(algorithm, options, *tuning_splits)[0] for options in grid]
            accuracy, seconds = _run_crfsuite(algorithm, grid[np.argmax(accuracies)], train, test)
            peer_accuracy = max(peer_accuracy, accuracy)
            yield {"trainer": name, "accuracy": accuracy, "seconds": seconds}
    tuning_corpus, corpus = _PackedCorpus(*tuning_splits), _PackedCorpus(train, test)
    for name in filter(config.is_selected, LOSSES):
        train_fn = jax.jit(functools.partial(tuning_corpus.train_model, name))
        accuracies = [
            tuning_corpus.compute_accuracy(train_fn(tuning_corpus.train, *setting))
            for setting in HYPERPARAMETER_GRID
        ]
        arguments = corpus.train, *HYPERPARAMETER_GRID[np.argmax(accuracies)]
        executable, compile_seconds = time_compile(
            functools.partial(corpus.train_model, name), *arguments
        )
        params, seconds = time_call(executable, *arguments)
        min_accuracy = peer_accuracy - 0.005 if name == "direct, eps < 0" else None
        yield {
            "trainer": name,
            "accuracy": corpus.compute_accuracy(params),
            "seconds": seconds,
            "compile_seconds": compile_seconds,
            "targets": {"accuracy": at_least(min_accuracy)},
        }
