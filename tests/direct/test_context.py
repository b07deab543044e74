"""`context=`, `return_solution=`, known optima, and the number of solves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import projgrad as pg
from projgrad.noise import Off
from projgrad.oracles import KnownOptimum, Regret
from projgrad.solvers import Chain, Custom, External, Knapsack, TopK
from tests.structures import enumerate_subsets

pytestmark = pytest.mark.usefixtures("strict_dtypes")

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
SCORES, TRUE_SCORES = np.float32(RNG.normal(1, size=(2, 4, 6)))
WEIGHTS, CAPACITIES = RNG.integers(1, 6, (4, 6)), np.array([0, 5, 7, 10])
SUBSETS = np.array(enumerate_subsets(6), np.float32)


def solve_knapsack(scores, context, xp=np):
    weights, capacity = (xp.asarray(x, np.float32) for x in context)
    subsets = xp.asarray(SUBSETS)
    return subsets[xp.where(subsets @ weights <= capacity, subsets @ scores, -np.inf).argmax()]


def solve_batch(scores):
    contexts = zip(WEIGHTS, CAPACITIES, strict=True)
    return np.array(list(map(solve_knapsack, scores, contexts, strict=True)))


@pytest.mark.parametrize(
    "solver",
    [Knapsack(None, 10), External(solve_knapsack), Custom(lambda *x: solve_knapsack(*x, jnp))],
    ids=type,
)
def test_context_reaches_the_solver_through_every_function(solver):
    @jax.jit
    def run(scores, context):
        def loss_fn(scores):
            options = {"noise": Off(), "context": context, "return_solution": True}
            loss, prediction = pg.direct_loss(scores, TRUE_SCORES, Regret(solver), -2.0, **options)
            return loss.sum(), (loss, prediction)

        layer = pg.differentiable_argmax(solver, -2.0)
        tx = pg.direct_loss_grad(-2.0, Regret(solver), noise=Off())
        extra = {"pullback": lambda g: (4 * g,), "targets": TRUE_SCORES, "context": context}
        return (
            jax.grad(loss_fn, has_aux=True)(scores),
            solver(scores, context=context),
            jax.grad(lambda s: -(layer(s, context=context) * TRUE_SCORES).sum())(scores),
            tx.update(None, tx.init(None), scores=scores, **extra)[0],
            pg.perceptron_loss(scores, TRUE_SCORES, Regret(solver), context=context),
        )

    prediction, optimum = solve_batch(SCORES), solve_batch(TRUE_SCORES)
    gradient = (solve_batch(SCORES + 2 * TRUE_SCORES) - prediction) / -2
    regret, margin = ((optimum - prediction) * np.stack([TRUE_SCORES, -SCORES])).sum(-1)
    expected = (gradient, (regret, prediction)), prediction, gradient, gradient, margin
    actual = run(SCORES, (WEIGHTS, CAPACITIES))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)
    assert gradient.any()


def test_knapsack_capacity_above_the_maximum_is_nan():
    actual = Knapsack(None, 7)(SCORES, context=(WEIGHTS, CAPACITIES))
    assert np.isnan(actual).any(-1).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("solver", "context", "message"),
    [
        (TopK(1), WEIGHTS, "TopK takes no context="),
        (Knapsack(None, 9), None, r"needs context=\(weights, capacity\)"),
        (Knapsack(None, 9), (WEIGHTS[0], 3), r"batch shape \(4,\)"),
        (Knapsack(None, 9), (WEIGHTS / 2, 3), "integer weights"),
        (Knapsack(WEIGHTS[0], 9), (WEIGHTS, 3), "weights=None"),
    ],
)
def test_invalid_context_raises_with_its_cause(solver, context, message):
    with pytest.raises(ValueError, match=message):
        pg.direct_loss(SCORES, TRUE_SCORES, Regret(solver), key=KEY, context=context)


def test_known_optimum_gives_the_same_loss_and_gradient():
    scores, true_scores = (
        (x.reshape(4, 3, 2), x[0, :4].reshape(2, 2)) for x in (SCORES, TRUE_SCORES)
    )
    where = np.arange(3) < np.array([[3], [2], [1], [0]])

    @jax.jit
    @jax.value_and_grad
    def run(scores, targets):
        return pg.direct_loss(scores, targets, Regret(Chain()), where=where, key=KEY).sum()

    actual = run(scores, KnownOptimum(true_scores, Chain()(true_scores, where=where)))
    assert actual[0] > 0
    jax.tree.map(np.testing.assert_allclose, actual, run(scores, true_scores))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_external_solves_each_distinct_problem_once(transform):
    calls = []

    def select_positive(scores):
        calls.append(scores.tobytes())
        return scores > 0

    def count_solves(differentiate, targets=TRUE_SCORES, scores=SCORES, **options):
        def loss_fn(scores):
            oracle = Regret(External(select_positive))
            return pg.direct_loss(scores, targets, oracle, key=KEY, **options).sum()

        calls.clear()
        fn = jax.value_and_grad(transform(loss_fn)) if differentiate else loss_fn
        jax.block_until_ready(transform(fn)(scores))
        assert len(set(calls)) == len(calls)
        return len(calls) / len(scores)

    assert count_solves(True) == 1 + 2 * 4 + 1  # The prediction, the samples, the optimum.
    assert count_solves(False) == 2
    assert count_solves(True, KnownOptimum(TRUE_SCORES, TRUE_SCORES > 0), noise=Off()) == 2
    assert count_solves(False, scores=0 * abs(SCORES)) == 1.25


@pytest.mark.parametrize("oracle_type", [Regret, pg.oracles.Hamming])
def test_gradient_and_hinge_make_one_host_call_each(oracle_type):
    oracle, targets = oracle_type(External(lambda scores: scores > 0)), np.float32(TRUE_SCORES > 1)

    def loss_fn(scores):
        hinge = pg.structured_hinge_loss(scores, targets, oracle)
        return (hinge + pg.direct_loss(scores, targets, oracle, key=KEY)).sum()

    text = jax.jit(jax.value_and_grad(loss_fn)).lower(SCORES).compile().as_text()
    assert text.count('custom_call_target="xla_ffi_python_cpu_callback"') == 2


@pytest.mark.parametrize(
    "solver",
    [
        lambda costs: costs == costs.min(),
        External(lambda costs: costs == costs.min()),
        lambda scores: jnp.argsort(-scores),
    ],
    ids=["minimizer", "external minimizer", "indices"],
)
def test_regret_rejects_a_solver_that_minimizes_or_returns_indices(solver):
    def loss_fn(scores):
        return pg.direct_loss(scores, TRUE_SCORES, Regret(solver), key=KEY).sum()

    with pytest.raises(ValueError, match="must maximize"):
        loss_fn(SCORES)
    value, gradient = jax.jit(jax.value_and_grad(loss_fn))(SCORES)
    assert np.isnan(value)
    assert np.isnan(gradient).any()


def test_regret_accepts_an_approximate_solver():
    weights = np.float32(RNG.uniform(1, 5, 20))

    def solve_greedily(scores):
        order = jnp.argsort(-scores / weights)
        is_selected = (jnp.asarray(weights)[order].cumsum() <= 30) & (scores[order] > 0)
        return is_selected[jnp.argsort(order)]

    true_scores = np.float32(RNG.uniform(1, 5, (2000, 20)))
    scores = true_scores + np.float32(RNG.normal(0, 0.1, true_scores.shape))
    run = jax.jit(
        lambda s: jax.vjp(
            lambda s: pg.direct_loss(s, true_scores, Regret(solve_greedily), key=KEY), s
        )[0]
    )
    assert np.isfinite(losses := run(scores)).all()
    assert losses.min() < 0
