"""The value and gradient of direct losses, against a smooth loss, a sort or a single solve."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import projgrad as pg
from benchmarks.harness.cases import Case, sample_normal
from benchmarks.harness.sections import Config
from benchmarks.harness.timing import format_shape
from projgrad import oracles, solvers

SAMPLE_COUNT = 64


def _differentiate(loss_fn: Callable) -> Callable:
    return jax.value_and_grad(lambda *arguments: loss_fn(*arguments).sum())


def _make_direct_loss(oracle: oracles.Oracle, eps: float | str, **options: Any) -> Callable:
    return _differentiate(
        lambda scores, targets, key: pg.direct_loss(
            scores, targets, oracle, eps, key=key, **options
        )
    )


def _compute_perturbed_loss(scores: Array, losses: Array, key: Array) -> Array:
    def compute_example_loss(scores: Array, losses: Array, key: Array) -> Array:
        make_perturbed_fun = optax.perturbations.make_perturbed_fun
        return make_perturbed_fun(lambda x: losses[x.argmax()], SAMPLE_COUNT, 1.0)(key, scores)

    return jax.vmap(compute_example_loss)(scores, losses, jax.random.split(key, len(scores)))


def _sample_labels(shape: tuple[int, ...]) -> Array:
    return jax.random.randint(jax.random.key(1), shape[:-1], 0, shape[-1])


def _sample_utilities(shape: tuple[int, ...]) -> Array:
    return jax.random.uniform(jax.random.key(1), shape)


def _sample_relevance(shape: tuple[int, ...]) -> Array:
    return jax.random.bernoulli(jax.random.key(1), 0.1, shape)


def _make_uniform_alignment(shape: tuple[int, ...]) -> Array:
    _, frame_count, symbol_count = shape
    return jnp.broadcast_to(jnp.arange(frame_count) * symbol_count // frame_count, shape[:-1])


def generate_cases(config: Config) -> Iterator[Case]:
    def generate_group(
        label: str,
        shape: tuple[int, ...],
        make_targets: Callable,
        methods: dict[str, Callable],
        has_transitions: bool = False,
    ) -> Iterator[Case]:
        group = f"{label}, {format_shape(shape)}"
        shape = tuple(min(n, 12 + n % 2) for n in shape) if config.is_small else shape

        def make_arguments() -> tuple:
            scores = sample_normal(shape)
            if has_transitions:
                scores = scores, sample_normal((shape[-1], shape[-1]), seed=2)
            return scores, make_targets(shape), jax.random.key(3)

        for name, function in methods.items():
            yield Case(group, name, function, make_arguments)

    def generate_solver_group(
        label: str,
        shape: tuple[int, ...],
        make_targets: Callable,
        solver: solvers.Solver,
        oracle: oracles.Oracle,
        **options: bool,
    ) -> Iterator[Case]:
        methods = {
            "one solve": lambda scores, *_: solver(scores),
            "direct_loss": _make_direct_loss(oracle, -3.0),
        }
        return generate_group(label, shape, make_targets, methods, **options)

    cross_entropy = optax.softmax_cross_entropy_with_integer_labels
    methods = {
        "cross-entropy": _differentiate(lambda scores, labels, _: cross_entropy(scores, labels)),
        "direct_loss": _make_direct_loss(oracles.Multiclass(), -3.0),
        "direct_loss, auto": _make_direct_loss(oracles.Multiclass(), "auto"),
    }
    yield from generate_group("Multiclass", (8192, 50_304), _sample_labels, methods)
    gumbel = pg.noise.Gumbel(num_samples=SAMPLE_COUNT)
    methods = {
        "optax.perturbations": _differentiate(_compute_perturbed_loss),
        "direct_loss": _make_direct_loss(oracles.Enumerated(), -1.0, noise=gumbel),
    }
    yield from generate_group("64 Gumbel samples", (1024, 1000), _sample_utilities, methods)
    methods = {
        "argsort": lambda scores, *_: jnp.argsort(scores),
        "AP, eps = 1": _make_direct_loss(oracles.AveragePrecision(), 1.0),
        "AP, eps = -1": _make_direct_loss(oracles.AveragePrecision(), -1.0),
        "NDCG, eps = 1": _make_direct_loss(oracles.NDCG(), 1.0),
        "NDCG(10), auto": _make_direct_loss(oracles.NDCG(10), "auto"),
        "ap_loss": _differentiate(lambda scores, labels, _: pg.ap_loss(scores, labels)),
    }
    yield from generate_group("Ranking", (1024, 1024), _sample_relevance, methods)
    assignment, chain = solvers.Assignment(), solvers.Chain()
    yield from generate_solver_group(
        "Regret(Assignment)",
        (256, 32, 32),
        _sample_utilities,
        assignment,
        oracles.Regret(assignment),
    )
    grid, parser = solvers.GridPath(), solvers.Arborescence()
    yield from generate_solver_group(
        "Regret(GridPath)",
        (128, 18, 18),
        lambda x: -_sample_utilities(x),
        grid,
        oracles.Regret(grid),
    )
    yield from generate_solver_group(
        "Hamming(Arborescence)", (64, 40, 41), _sample_labels, parser, oracles.Hamming(parser)
    )
    yield from generate_solver_group(
        "BoundaryError",
        (32, 800, 100),
        _make_uniform_alignment,
        solvers.Alignment(),
        oracles.BoundaryError(),
    )
    yield from generate_solver_group(
        "Hamming(Chain)",
        (64, 256, 32),
        _sample_labels,
        chain,
        oracles.Hamming(chain),
        has_transitions=True,
    )
