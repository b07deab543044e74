import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis.extra.numpy import arrays

import projgrad as pg
from projgrad.noise import Gumbel, Normal, Off
from projgrad.oracles import Enumerated, Multiclass, Solution

pytestmark = pytest.mark.usefixtures("strict_dtypes")

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
SCORES = RNG.normal(size=(6, 5)).astype(np.float32)
LOSSES = RNG.uniform(size=(6, 5)).astype(np.float32)
LABELS = np.array([0, 1, 2, 3, 4, 0])
nan, inf = np.nan, np.inf

for_each_noise = pytest.mark.parametrize(
    "noise", [Off(), Gumbel(), Gumbel(1.0, 4), Normal()], ids=repr
)
for_each_difference = pytest.mark.parametrize("central", [False, True])


def value_and_grad(scores, targets, oracle, eps, **options):
    def loss(scores):
        return pg.direct_loss(scores, targets, oracle, eps, **options)

    value, pullback = jax.vjp(
        loss, jax.tree.map(jnp.asarray, scores) if isinstance(scores, dict) else jnp.asarray(scores)
    )
    return value, pullback(jnp.ones_like(value))[0]


def compute_closed_form(scores, losses, eps, scale=1.0, central=False):
    scores, losses = np.longdouble(scores), np.longdouble(losses)
    baseline_eps = -eps if central else 0
    shifted, baseline = (
        scipy.special.softmax((scores + step * losses) / scale, -1) for step in (eps, baseline_eps)
    )
    return np.float64((shifted - baseline) / (eps - baseline_eps))


def test_gradient_matches_precomputed_values():
    value, gradient = value_and_grad([1.0, 0], [1, 0], Enumerated(), -2, noise=Off())
    assert (value, gradient.tolist()) == (1, [0.5, -0.5])
    for eps in (1e-4, -1e-8, 1e-20):
        _, gradient = value_and_grad([1.0, 0, -1], [1, 0, 0.5], Enumerated(), eps)
        np.testing.assert_allclose(gradient, [0.193, -0.174, -0.019], atol=5e-4)


@for_each_difference
@pytest.mark.parametrize("eps", [-2.0, -0.5, 0.5, 2.0])
@given(numbers=arrays(np.int8, (2, 5)))
def test_gradient_matches_the_finite_difference(eps, central, numbers):
    scores, losses = numbers / np.float32(16)

    def solve_by_enumeration(step):
        return np.eye(5)[max(range(5), key=lambda y: scores[y] + step * losses[y])]

    value, gradient = value_and_grad(
        scores, losses, Enumerated(), eps, noise=Off(), central=central
    )
    assert float(value) == solve_by_enumeration(0) @ losses
    baseline_eps = -eps if central else 0
    np.testing.assert_array_equal(
        gradient,
        (solve_by_enumeration(eps) - solve_by_enumeration(baseline_eps)) / (eps - baseline_eps),
    )


@pytest.mark.parametrize("eps", [-1.5, 1.5])
def test_gradient_propagates_through_a_nonlinear_score(eps):
    def score_fn(w):
        return jnp.tanh(SCORES.T @ w)

    w, losses = jnp.linspace(-0.2, 0.2, 6, dtype=jnp.float32), np.float32([0, 2, 0, 2, 1])
    actual = jax.grad(
        lambda w: pg.direct_loss(score_fn(w), losses, Enumerated(), eps, noise=Off())
    )(w)
    prediction, direct = np.argmax(score_fn(w)), np.argmax(score_fn(w) + eps * losses)
    assert prediction != direct
    jacobian = jax.jacobian(score_fn)(w)
    np.testing.assert_allclose(actual, (jacobian[direct] - jacobian[prediction]) / eps, atol=1e-6)


@for_each_difference
@pytest.mark.parametrize("scale", [0.3, 1.0])
@pytest.mark.parametrize("eps", [-1e4, -30, -3, -1e-3, 1e-7, 0.1, 1, 200])
def test_closed_form_is_accurate_for_any_eps(eps, scale, central):
    _, actual = value_and_grad(
        SCORES, LOSSES, Enumerated(), eps, noise=Gumbel(scale), central=central
    )
    expected = compute_closed_form(SCORES, LOSSES, eps, scale, central)
    np.testing.assert_allclose(actual, expected, atol=3e-6 * np.abs(expected).max())


def test_gradient_is_invariant_to_large_offsets():
    scores, losses = np.array([1.0, 0, -1]), np.array([1, 0, 0.5])
    for noise in (Off(), Gumbel()):
        _, expected = value_and_grad(scores, losses, Enumerated(), -1.125, noise=noise)
        _, actual = value_and_grad(scores + 1e7, losses + 1e4, Enumerated(), -1.125, noise=noise)
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@for_each_difference
@pytest.mark.parametrize("eps", [-2.0, 2.0])
def test_sampled_gumbel_noise_averages_to_the_closed_form(eps, central):
    noise = Gumbel(0.7, 50_000)
    _, actual = value_and_grad(
        SCORES, LOSSES, Enumerated(), eps, noise=noise, key=KEY, central=central
    )
    np.testing.assert_allclose(
        actual, compute_closed_form(SCORES, LOSSES, eps, 0.7, central), atol=5e-3
    )


@pytest.mark.parametrize("eps", [-1.0, 1.0])
def test_normal_noise_averages_to_the_probit(eps):
    _, actual = value_and_grad(
        [0.5, 0], [1, 0], Enumerated(), eps, noise=Normal(2, 100_000), key=KEY
    )
    normal_cdf = scipy.stats.norm(scale=2 * 2**0.5).cdf
    expected = (normal_cdf(0.5 + eps) - normal_cdf(0.5)) / eps
    np.testing.assert_allclose(actual, [expected, -expected], atol=5e-3)


def test_noise_is_shared_by_solves_and_independent_across_examples():
    scores, noise = jnp.zeros((200, 5)), Gumbel(num_samples=1)
    _, unchanged = value_and_grad(scores, jnp.ones((200, 5)), Enumerated(), 1, noise=noise, key=KEY)
    assert not unchanged.any()
    _, varied = value_and_grad(scores, jnp.zeros(200, int), Multiclass(), -9, noise=noise, key=KEY)
    assert len(np.unique(varied, axis=0)) == 5


@for_each_noise
def test_value_is_the_task_loss_without_noise(noise):
    actual = pg.direct_loss(SCORES, LABELS, Multiclass(), -1.0, noise=noise, key=KEY)
    np.testing.assert_array_equal(actual, SCORES.argmax(-1) != LABELS)


def test_cost_matrix_is_true_by_predicted():
    cost = np.random.default_rng(1).uniform(size=(5, 5))
    value, gradient = value_and_grad(SCORES, LABELS, Multiclass(cost.tolist()), -2)
    np.testing.assert_allclose(value, cost[LABELS, SCORES.argmax(-1)], rtol=1e-6)
    np.testing.assert_allclose(gradient, compute_closed_form(SCORES, cost[LABELS], -2), atol=1e-6)


@for_each_noise
@pytest.mark.parametrize("fill_value", [nan, inf, 1e9])
def test_result_is_invariant_to_padding(noise, fill_value):
    def pad(x, value):
        return np.pad(x, ((0, 2), (0, 3))[: x.ndim], constant_values=value)

    is_valid = pad(np.ones((6, 5), bool), False)
    for oracle, targets, target_fill_value in (
        (Enumerated(), LOSSES, fill_value),
        (Multiclass(), LABELS, -100),
    ):
        value, gradient = value_and_grad(SCORES, targets, oracle, -2, noise=noise, key=KEY)
        actual = value_and_grad(
            pad(SCORES, fill_value),
            pad(targets, target_fill_value),
            oracle,
            -2,
            noise=noise,
            key=KEY,
            where=is_valid,
        )
        np.testing.assert_array_equal(actual[0], pad(value, 0))
        np.testing.assert_allclose(actual[1], pad(gradient, 0), atol=1e-7)


def test_where_masks_examples_and_broadcasts():
    value, gradient = value_and_grad(SCORES, LABELS, Multiclass(), -2)
    is_valid = np.array([1, 1, 0, 1, 0, 1])
    for where in (is_valid, is_valid.tolist(), is_valid[:, None] > 0):
        actual = value_and_grad(
            SCORES, np.where(is_valid, LABELS, -1), Multiclass(), -2, where=where
        )
        np.testing.assert_array_equal(actual[0], np.asarray(value) * is_valid)
        np.testing.assert_array_equal(actual[1], np.asarray(gradient) * is_valid[:, None])


@for_each_noise
@for_each_difference
@pytest.mark.parametrize("eps", [-1e3, 1e3])
def test_infinite_scores(noise, eps, central):
    scores = [[0.5, -inf, 0], [-inf, -inf, -inf], [0, inf, 1]]
    losses = [[1, -50 * np.sign(-eps), 0.5], [1, 1, 1], [1, 2, 3]]
    value, gradient = value_and_grad(
        scores, losses, Enumerated(), eps, noise=noise, key=KEY, central=central
    )
    assert value.tolist() == [1, 0, 2]
    assert jnp.isfinite(gradient).all()
    assert gradient[0, 1] == 0
    assert not gradient[1:].any()


@for_each_noise
def test_nan_propagates_only_to_its_example(noise):
    scores, losses = SCORES.copy(), LOSSES.copy()
    scores[1, 2] = losses[4, np.argmin(scores[4])] = nan
    value, gradient = value_and_grad(scores, losses, Enumerated(), -2, noise=noise, key=KEY)
    has_nan = np.isin(np.arange(6), [1, 4])
    np.testing.assert_array_equal(jnp.isnan(value), has_nan)
    np.testing.assert_array_equal(jnp.isnan(gradient), np.tile(has_nan[:, None], 5))


@pytest.mark.parametrize("labels", [[0, 1, 1], [False, True, True], [0.0, 1.0, 1.0]])
def test_label_containers_and_dtypes_are_equivalent(labels):
    expected = value_and_grad(SCORES[:3, :2], jnp.array([0, 1, 1]), Multiclass(), -2)
    for convert in (list, tuple, np.array, jnp.array, np.uint8):
        actual = value_and_grad(SCORES[:3, :2], convert(labels), Multiclass(), -2)
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


@for_each_noise
@pytest.mark.parametrize("label", [-1, 5, 0.5])
def test_label_out_of_range_raises_or_is_nan_when_traced(label, noise):
    def run(scores, labels):
        return value_and_grad(scores, labels, Multiclass(), -2, noise=noise, key=KEY)

    labels = np.array([0, label])
    with pytest.raises(ValueError, match=f"Label {label} is out of range"):
        run(SCORES[:2], labels)
    with pytest.raises(ValueError, match="out of range"):
        jax.jit(lambda scores: run(scores, labels))(SCORES[:2])
    value, gradient = jax.jit(run)(SCORES[:2], labels)
    assert jnp.isnan(value).tolist() == [False, True]
    assert jnp.isnan(gradient[1]).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_scores_are_compared_in_float32(dtype):
    scores = jnp.array([2048, 2048], dtype)
    value, gradient = value_and_grad(scores, 1, Multiclass(), -0.25, noise=Off())
    assert (value.dtype, gradient.dtype) == (jnp.float32, dtype)
    assert gradient.tolist() == [4, -4]


def test_float64_and_integer_scores():
    with jax.enable_x64():
        _, gradient = value_and_grad(np.float64(SCORES), LOSSES, Enumerated(), -2)
        np.testing.assert_allclose(gradient, compute_closed_form(SCORES, LOSSES, -2), atol=1e-15)
    assert pg.direct_loss([[3, 1]], [1], Multiclass(), -1).tolist() == [1]


@for_each_noise
def test_batch_axes_jit_vmap_and_forward_mode(noise):
    def loss(scores, labels, oracle, eps, noise):
        return pg.direct_loss(scores, labels, oracle, eps, noise=noise, key=KEY)

    arguments = Multiclass(1 - np.eye(5)), -2.0, noise
    value, gradient = value_and_grad(SCORES, LABELS, *arguments[:2], noise=noise, key=KEY)
    nested = jax.jit(loss)(SCORES.reshape(2, 3, 5), LABELS.reshape(2, 3), *arguments)
    np.testing.assert_array_equal(nested.ravel(), value)
    mapped = jax.vmap(lambda scores, label: loss(scores, label, *arguments))(SCORES, LABELS)
    np.testing.assert_array_equal(mapped, value)
    _, tangent = jax.jvp(lambda s: jax.jit(loss)(s, LABELS, *arguments), (SCORES,), (LOSSES,))
    np.testing.assert_allclose(tangent, (gradient * LOSSES).sum(-1), atol=1e-6)
    assert loss(SCORES[:0], LABELS[:0], *arguments).shape == (0,)


class BitwiseOracle:
    """A user's oracle: independent bits under the Hamming loss, with scores in two parts."""

    score_ndim = {"row": 1, "grid": 2}  # noqa: RUF012

    def solve(self, scores, target, eps):
        bits = jax.tree.map(
            lambda s, t: (s + eps * (1 - 2 * t) > 0).astype(s.dtype), scores, target
        )
        return Solution(bits, sum(jnp.abs(bits[part] - target[part]).sum() for part in bits))


@pytest.mark.parametrize("eps", [-0.7, 0.7])
def test_custom_oracle_matches_brute_force(eps):
    def split(x):
        return {"row": x[:, :1], "grid": x[:, 1:].reshape(-1, 2, 2)}

    targets = np.float32(LOSSES > 0.5)
    value, gradient = value_and_grad(
        split(SCORES), split(targets), BitwiseOracle(), eps, noise=Off()
    )
    outputs = np.array(list(itertools.product([0, 1], repeat=5)))
    losses = np.abs(outputs - targets[:, None]).sum(-1)
    prediction, direct = (
        outputs[(SCORES @ outputs.T + step * losses).argmax(-1)] for step in (0, eps)
    )
    np.testing.assert_array_equal(value, np.abs(prediction - targets).sum(-1))
    jax.tree.map(np.testing.assert_allclose, gradient, split((direct - prediction) / eps))

    _, sampled = value_and_grad(
        split(SCORES), split(targets), BitwiseOracle(), eps, key=KEY, where=[1] * 5 + [0]
    )
    assert sampled["grid"][:5].any()
    assert not sampled["grid"][5].any()


class WrongShapeOracle:
    def solve(self, scores, target, eps):
        return Solution(jnp.argmax(scores), 0.0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"eps": 0}, "eps must be finite and not zero"),
        ({"eps": nan}, "eps must be finite"),
        ({"eps": [1.0, 2.0]}, "eps must be one number"),
        ({"eps": lambda step: 1.0}, "eps must be one number"),
        ({"targets": LABELS[:5]}, r"targets of shape \(6,\)"),
        ({"targets": LABELS[:, None]}, r"targets of shape \(6,\)"),
        ({"targets": np.eye(5)[LABELS]}, "not one-hot"),
        ({"targets": None}, "one array of targets"),
        ({"oracle": Enumerated()}, r"targets of shape \(6, 5\)"),
        ({"oracle": Multiclass(np.ones((4, 4)))}, "there are 5 classes"),
        ({"oracle": Multiclass}, "An oracle is an object"),
        ({"oracle": WrongShapeOracle(), "noise": Off()}, "Oracle.solve must return features"),
        ({"oracle": WrongShapeOracle(), "targets": LABELS[:5]}, "batch shape"),
        ({"noise": Normal()}, "needs a random key"),
        ({"noise": Gumbel(num_samples=2)}, "needs a random key"),
        ({"noise": Gumbel}, "noise must come from pg.noise"),
        ({"where": np.ones(5, bool)}, "`where` has shape"),
        ({"scores": 1.0}, "at least 1 axes"),
        ({"scores": SCORES[:, :0]}, "at least one candidate"),
        ({"scores": SCORES * 1j}, "must be real"),
    ],
)
def test_invalid_call_raises_with_its_cause(overrides, message):
    arguments = {"scores": SCORES, "targets": LABELS, "oracle": Multiclass(), "eps": -1.0}
    with pytest.raises(ValueError, match=message):
        pg.direct_loss(**arguments | overrides)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Gumbel(0), "scale must be one positive"),
        (lambda: Normal(-1.0), "scale must be one positive"),
        (lambda: Normal([1.0, 2.0]), "scale must be one positive"),
        (lambda: Gumbel(num_samples=0), "num_samples must be a positive integer"),
        (lambda: Gumbel(num_samples=2.5), "num_samples must be a positive integer"),
        (lambda: Multiclass(np.ones((2, 3))), "square"),
        (lambda: Multiclass([[0, inf], [1, 0]]), "finite"),
    ],
)
def test_invalid_arguments_raise_at_construction(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()
