"""AveragePrecision, NDCG and F1, and `ap_loss`, which reads lists as they do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import f1_score

import projgrad as pg
from projgrad.oracles import F1, NDCG, AveragePrecision
from tests.outputs import METRICS, compute_pair_features, enumerate_predictions, enumerate_rankings

pytestmark = pytest.mark.usefixtures("strict_dtypes")

nan, inf = np.nan, np.inf
for_each_metric = pytest.mark.parametrize("oracle_type", METRICS)

LOSSES = {
    "AP+": functools.partial(pg.direct_loss, oracle=AveragePrecision(), eps=1.0),
    "AP-": functools.partial(pg.direct_loss, oracle=AveragePrecision(), eps=-1.0),
    "NDCG+": functools.partial(pg.direct_loss, oracle=NDCG(), eps=1.0),
    "F1-": functools.partial(pg.direct_loss, oracle=F1(), eps=-9.0, noise=pg.noise.Off()),
    "AP auto": functools.partial(pg.direct_loss, oracle=AveragePrecision()),
    "NDCG auto": functools.partial(pg.direct_loss, oracle=NDCG()),
    "hinge": functools.partial(pg.structured_hinge_loss, oracle=AveragePrecision()),
    "ap_loss": pg.ap_loss,
}
for_each_loss = pytest.mark.parametrize("name", LOSSES)


@functools.partial(jax.jit, static_argnums=0)
def value_and_grad(name, scores, labels, where=None):
    value, pullback = jax.vjp(lambda s: LOSSES[name](s, labels, where=where), scores)
    return value, pullback(jnp.ones_like(value))[0]


@jax.jit
def solve(oracle, scores, labels, eps):
    return oracle.solve(scores, labels, eps)


def sample_list(size, positive_fraction, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(size) < max(positive_fraction * size, 1)
    return np.float32(rng.normal(size=size) + labels), labels


def compute_best_objective(oracle_type, scores, labels, eps):
    """Return the highest objective, by the unoptimized dynamic program in float64."""
    positives, negatives = (np.sort(np.float64(scores[x]))[::-1] for x in (labels, ~labels))
    above, pairs = np.arange(len(negatives) + 1), len(positives) * len(negatives)
    ideal = (1 / np.log2(2 + np.arange(len(positives)))).sum()
    value = np.zeros(len(above))
    for i, p in enumerate(positives, 1):
        gains = (
            i / (i + above) / len(positives)
            if oracle_type is AveragePrecision
            else 1 / np.log2(1 + i + above) / ideal
        )
        gaps = np.append(0, (p - negatives).cumsum())
        value = np.maximum.accumulate(value) + (gaps[-1] - 2 * gaps) / pairs - eps * gains
    return value.max() + eps


def compute_objective(solution, scores, eps):
    return np.float64(solution.features) @ np.float64(scores) + eps * float(solution.loss)


@for_each_metric
@pytest.mark.parametrize("labels", [[1, 0], [1, 0, 0, 0, 0], [1, 1, 0, 1, 1]])
def test_imbalanced_lists_match_brute_force(oracle_type, labels):
    pg.testing.check_oracle(oracle_type(), labels, enumerate_rankings(METRICS[oracle_type], labels))


@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0], [1], [0]])
def test_f1_of_imbalanced_lists_matches_brute_force(labels):
    pg.testing.check_oracle(F1(), labels, enumerate_predictions(labels))


@for_each_metric
@pytest.mark.parametrize("positive_fraction", [0.001, 0.03, 0.2, 0.9])
def test_long_lists_match_scikit_learn_and_the_reference_dynamic_program(
    oracle_type, positive_fraction
):
    scores, labels = sample_list(1100, positive_fraction)
    prediction = solve(oracle_type(), scores, labels, 0.0)
    assert 1 - prediction.loss == pytest.approx(METRICS[oracle_type](labels, scores), abs=1e-6)
    np.testing.assert_allclose(
        prediction.features, compute_pair_features(labels, scores), rtol=1e-6
    )
    for eps in (-100.0, -1.0, -0.01, 0.01, 1.0, 100.0):
        actual = compute_objective(solve(oracle_type(), scores, labels, eps), scores, eps)
        assert actual == pytest.approx(
            compute_best_objective(oracle_type, scores, labels, eps), abs=3e-7 * (1 + abs(eps))
        )


@for_each_metric
@given(
    scores=arrays(np.int8, 40, elements=st.integers(-6, 6)),
    labels=arrays(bool, 38, fill=st.nothing()),
    eps=st.sampled_from([-50.0, -3.0, -0.1, 0.0, 0.1, 3.0, 50.0]),
)
def test_tied_lists_match_the_reference_dynamic_program(oracle_type, scores, labels, eps):
    scores, labels = np.float32(scores), np.append(labels, [True, False])
    actual = compute_objective(solve(oracle_type(), scores, labels, eps), scores, eps)
    assert actual == pytest.approx(
        compute_best_objective(oracle_type, scores, labels, eps), abs=2e-5
    )


@for_each_metric
@pytest.mark.parametrize("eps", [-1.0, 1.0])
def test_outliers_do_not_reduce_accuracy_for_other_items(oracle_type, eps):
    scores, labels = sample_list(1100, 0.2)
    scores[:20] = np.where(scores[:20] > 0, 1e6, -1e6)
    extreme = np.where(abs(scores) == 1e6, scores * 3e32, scores)
    actual, expected = (solve(oracle_type(), s, labels, eps) for s in (extreme, scores))
    assert actual.loss == pytest.approx(float(expected.loss), abs=1e-6)
    np.testing.assert_array_equal(actual.features[20:], expected.features[20:])


@pytest.mark.parametrize("eps", [-3000.0, -30.0, 0.0, 30.0, 3000.0])
def test_f1_of_a_long_list_matches_a_search_over_all_counts(eps):
    scores, labels = sample_list(1100, 0.2)
    positive_sums, negative_sums = (
        np.append(0, np.sort(np.float64(scores[x]))[::-1].cumsum()) for x in (labels, ~labels)
    )
    a, b = np.ogrid[: len(positive_sums), : len(negative_sums)]
    best = (positive_sums[a] + negative_sums[b] + eps * (1 - 2 * a / (a + b + labels.sum()))).max()
    actual = solve(F1(), scores, labels, eps)
    assert compute_objective(actual, scores, eps) == pytest.approx(best, abs=1e-3)
    assert 1 - actual.loss == pytest.approx(f1_score(labels, actual.features), abs=1e-6)


def test_negative_eps_ranks_the_positive_above_both_negatives():
    scores, labels = np.float32([0, 0.3, 0.25]), np.array([1, 0, 0])
    assert solve(AveragePrecision(), scores, labels, -1.0).loss == 0
    np.testing.assert_allclose(value_and_grad("AP-", scores, labels)[1], [-2, 1, 1])


@for_each_loss
def test_single_class_and_empty_lists_have_zero_loss(name):
    scores, labels = (
        np.float32([[-1, -2, -3], [1, 2, 3], [nan] * 3]),
        np.array([[0] * 3, [1] * 3, [7] * 3]),
    )
    value, gradient = value_and_grad(name, scores, labels, np.array([1, 1, 0]))
    assert not value.any()
    assert not gradient.any()


@for_each_loss
def test_ties_have_positive_loss_in_any_order(name):
    labels = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1]])
    value, gradient = value_and_grad(name, np.float32([[0, -0.0, 0]] * 3), labels, np.ones(3))
    assert value[0] == value[1] == value[2] > 0
    assert (gradient.diagonal() < 0).all()  # So a model trains from zero weights.


@for_each_loss
def test_result_is_invariant_to_padding_and_label_encoding(name):
    scores, labels = sample_list(40, 0.3)
    scores, is_valid = scores.round(1), np.random.default_rng(1).permutation(300) < 40
    expected = value_and_grad(name, scores, labels)
    assert expected[1].any()
    for fill_value, encoded_labels in (nan, labels), (inf, 2 * labels - 1), (-inf, labels / 1):
        padded, padded_targets = np.full((2, 300), fill_value, np.float32)
        padded[is_valid], padded_targets[is_valid] = scores, encoded_labels
        value, gradient = value_and_grad(name, padded, padded_targets, is_valid)
        assert value == pytest.approx(float(expected[0]), abs=1e-6)
        np.testing.assert_allclose(gradient[is_valid], expected[1], atol=1e-6)
        assert not gradient[~is_valid].any()
        concrete = functools.partial(
            LOSSES[name], targets=padded_targets.tolist(), where=is_valid.tolist()
        )
        assert jax.eval_shape(concrete, padded).shape == ()  # Padding is not validated.


@for_each_loss
def test_nan_infinity_and_invalid_labels(name):
    scores = np.float32([[1, nan, 0], [1, 2, 0], [1, 2, 0], [inf, inf, 0], [inf, -inf, 0]])
    labels = np.array([[1, 0, 0], [-2, 0, 0], [1, 0, -1], [1, 0, 0], [1, 1, 0]])
    value, gradient = value_and_grad(name, scores, labels)
    assert jnp.isnan(value[:3]).all()
    assert jnp.isnan(gradient[:3]).all()
    assert jnp.isfinite(value[3:]).all()
    assert jnp.isfinite(gradient[3:]).all()
    for row, message in (
        (labels[1], "Label -2 is out"),
        (labels[2], "both 0 and -1"),
        ([1], "shape"),
    ):
        with pytest.raises(ValueError, match=message):
            LOSSES[name](scores[1], row)


def test_quadratic_method_rejects_a_long_list_at_trace_time():
    scores, labels = sample_list(40_000, 0.01)

    def loss(scores, eps, central=False):
        return pg.direct_loss(scores, labels, AveragePrecision(), eps, central=central)

    for eps, central in (-1.0, False), (1.0, True), (pg.AdaptiveEps(-1.0), False):
        with pytest.raises(ValueError, match=r"at most 32,768 items.*positive eps"):
            jax.eval_shape(functools.partial(loss, eps=eps, central=central), scores)
    traced = jax.jit(jax.grad(loss))
    assert jnp.isnan(traced(scores, -1.0)).all()
    assert jnp.isfinite(traced(scores, 1.0)).all()


def test_positive_eps_takes_memory_linear_in_the_list():
    lists = jax.ShapeDtypeStruct((101_000,), "float32"), jax.ShapeDtypeStruct((101_000,), bool)
    compiled = value_and_grad.lower("AP+", *lists).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * 101_000


def compute_reference_ap_loss(scores, labels, delta):
    scores, gradient, best, precisions = np.float64(scores), np.zeros(len(scores)), 0, []
    for i in sorted(np.flatnonzero(labels), key=lambda i: scores[i]):
        ramp = np.clip((scores - scores[i]) / (2 * delta) + 0.5, 0, 1)
        row = ramp * ~labels / (1 + np.delete(ramp, i).sum())
        precision = 1 - row.sum()
        if precision < best:
            row *= (1 - best) / (1 - precision)
        best = max(best, precision)
        gradient += row
        gradient[i] = -row.sum()
        precisions.append(best)
    return 1 - np.mean(precisions), gradient / labels.sum()


@pytest.mark.parametrize("delta", [2.0**-12, 0.3, 1.0, 100.0])
def test_ap_loss_matches_its_definition(delta):
    scores, labels = sample_list(3000, 0.1)
    run = jax.jit(jax.value_and_grad(lambda s: pg.ap_loss(s, labels, delta=delta)))
    heavy_tailed = np.float32(np.random.default_rng(0).standard_cauchy(3000) ** 5)
    for s in (scores, scores.round(), heavy_tailed):
        value, gradient = compute_reference_ap_loss(s, labels, delta)
        assert run(s)[0] == pytest.approx(value, abs=1e-6)
        np.testing.assert_allclose(run(s)[1], gradient, atol=1e-5 * abs(gradient).max())


def test_ap_loss_is_offset_invariant_and_rejects_an_invalid_delta():
    scores, labels = sample_list(40, 0.3)
    expected, actual = (value_and_grad("ap_loss", scores.round() + x, labels) for x in (0, 1e7))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-7), actual, expected)
    with pytest.raises(ValueError, match="delta must be one positive"):
        pg.ap_loss(scores, labels, delta=0)


def test_ranking_rejects_a_column_of_scores():
    scores, labels = np.ones((5, 1)), np.eye(5, 1)
    with pytest.raises(ValueError, match=r"scores\[\.\.\., 0\]"):
        pg.direct_loss(scores, labels, pg.oracles.AveragePrecision(), 1.0)
    with pytest.raises(ValueError, match="lists of one item"):
        pg.ap_loss(scores, labels[:, 0])
