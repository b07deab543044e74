"""The forms that targets and masks may take for the oracles over solvers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import projgrad as pg
from projgrad.oracles import BoundaryError, Enumerated, Hamming, Multiclass, Regret
from projgrad.solvers import Chain, TopK
from tests.structures import enumerate_taggings

pytestmark = pytest.mark.usefixtures("strict_dtypes")

KEY, RNG, nan, inf = jax.random.key(0), np.random.default_rng(0), np.nan, np.inf
UNARY, TRANSITIONS = np.float32(RNG.normal(size=(4, 5, 3))), np.float32(RNG.normal(size=(3, 3)))
TAGS = np.tile([0, 0, 1, 2, 2], (4, 1))
assert_close = functools.partial(
    jax.tree.map, functools.partial(np.testing.assert_allclose, atol=1e-6)
)


@jax.jit
def value_and_grad(oracle, scores, targets, where=None):
    def loss(scores):
        return pg.direct_loss(scores, targets, oracle, -3.0, where=where, key=KEY)

    value, pullback = jax.vjp(loss, scores)
    return value, pullback(jnp.ones_like(value))[0]


def pad(x, value, *widths):
    return np.pad(x, [(0, width) for width in widths], constant_values=value)


def test_padded_chain_accepts_labels_or_indicators():
    value, (unary, transitions) = value_and_grad(Hamming(Chain()), (UNARY, TRANSITIONS), TAGS)
    unary_features, transition_features = map(np.array, zip(*enumerate_taggings(5, 3), strict=True))
    totals = np.tensordot(UNARY, unary_features, ((1, 2), (1, 2)))
    totals += (transition_features * TRANSITIONS).sum((1, 2))
    is_error = unary_features[totals.argmax(1)].argmax(-1) != TAGS
    np.testing.assert_array_equal(value, 2 * is_error.sum(-1))
    expected = pad(value, 0, 1), (pad(unary, 0, 1, 2, 0), transitions)
    scores, is_valid = (pad(UNARY, nan, 1, 2, 0), TRANSITIONS), pad(TAGS >= 0, False, 1, 2)
    for targets in pad(TAGS, -100, 1, 2), pad(np.eye(3)[TAGS], nan, 1, 2, 0):
        assert_close(value_and_grad(Hamming(Chain()), scores, targets, is_valid), expected)


def test_direct_loss_grad_sums_shared_scores_and_skips_padded_examples():
    is_valid, oracle = np.arange(5) < np.array([[5], [2], [0], [3]]), Regret(Chain())
    scores, targets = (UNARY, TRANSITIONS), (-UNARY, TRANSITIONS.T)
    tx = optax.chain(pg.direct_loss_grad(-3.0, oracle), optax.scale(3.0))
    update = functools.partial(
        tx.update, pullback=lambda g: (g,), targets=targets, where=is_valid, key=KEY
    )
    actual, state = jax.jit(update)(None, tx.init(None), scores=scores)
    value, expected = value_and_grad(oracle, scores, targets, is_valid)
    assert_close((actual, 3 * state[0].task_loss), (expected, value.sum()))


def test_boundary_error_is_invariant_to_padding():
    value, gradient = value_and_grad(BoundaryError(), UNARY, TAGS)
    is_valid = pad(np.ones(UNARY.shape, bool), False, 0, 2, 1)
    actual = value_and_grad(
        BoundaryError(), pad(UNARY, nan, 0, 2, 1), pad(TAGS, -1, 0, 2), is_valid
    )
    assert_close(actual, (value, pad(gradient, 0, 0, 2, 1)))
    assert gradient.any()


def test_invalid_traced_target_gives_nan_only_in_its_example():
    tags, true_scores = TAGS.copy(), UNARY[:, 0].copy()
    tags[1, 2], true_scores[1, 2] = 3, inf
    for oracle, scores, targets in (
        (Hamming(Chain()), (UNARY, TRANSITIONS), tags),
        (BoundaryError(), UNARY, tags),
        (Hamming(TopK(1)), UNARY[:, 0], tags[:, :3]),
        (Regret(TopK(1)), UNARY[:, 0], true_scores),
    ):
        value, _ = value_and_grad(oracle, scores, targets)
        assert jnp.isnan(value).tolist() == [False, True, False, False]


def test_target_encodings_are_equivalent():
    assert pg.perceptron_loss([[1, 0], [0, 2]], [1, 0], Hamming(pg.solvers.Assignment())) == 3
    for target in [1, 0, 1, 9], [1, -1, 1, 9], [True, False, True, True]:
        assert pg.perceptron_loss([3, 2, 1, 0], target, Hamming(TopK(2)), where=[1, 1, 1, 0]) == 1


def test_margin_losses_use_the_best_selectable_output():
    assert pg.perceptron_loss([1, 3, 2], [0, 1, 0], Enumerated()) == 1
    assert pg.perceptron_loss([2, 1], 1, Multiclass([[0, 0], [0, 0]])) == 1
    assert pg.structured_hinge_loss([1, -inf, 2], 1, Multiclass([[0] * 3, [1, 0, 5], [0] * 3])) == 6
    assert pg.perceptron_loss([3, 2, -inf, 0], [0, 0, 1, 1], Hamming(TopK(1))) == 3


def test_only_scores_have_a_derivative():
    def compute_total_loss(scores, cost, true_scores):
        hinge = pg.structured_hinge_loss(scores, 1, Multiclass(cost))
        return hinge + pg.direct_loss(scores, true_scores, Regret(TopK(1)), -3.0, key=KEY)

    scores, *others = jax.jit(jax.grad(compute_total_loss, (0, 1, 2)))(
        jnp.zeros(2), 1 - jnp.eye(2), jnp.arange(2.0)
    )
    assert scores.all()
    assert not any(gradient.any() for gradient in others)


class OracleWithoutTruth:
    solve = Multiclass().solve


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((UNARY, TRANSITIONS), TAGS + 1, Hamming(Chain())), "Label 3 is out of range"),
        (
            ((UNARY, TRANSITIONS), TAGS[:, 1:], Hamming(Chain())),
            r"integer labels of shape \(4, 5\)",
        ),
        (((UNARY, TRANSITIONS), UNARY, Regret(Chain())), "the true scores"),
        (([1, 2], 1, Hamming(TopK(1))), "indicator of the true structure"),
        (([1, 2], None, Hamming(pg.solvers.Argmax())), "indicator of the true structure"),
        (([1, 2], [0, 2], Hamming(TopK(1))), "binary labels"),
        (([1, 2], [0, -inf], Regret(TopK(1))), "must be finite"),
        (([1, 2], [0, 1], Regret(TopK(3))), "k is 3"),
        (([1, 2], [0, 1], Regret(jnp.argmax)), "must return an indicator"),
        (([1, 2], [0, 1], TopK(1)), r"such as Multiclass\(\) or Hamming\(solver\)"),
        (([1, 2], 1, OracleWithoutTruth()), "needs a method truth"),
    ],
)
def test_invalid_call_raises_with_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        pg.structured_hinge_loss(*arguments)
