"""The data of each plot, read from its Matplotlib artists."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

import projgrad as pg
from tests.outputs import ORACLES
from tests.sets.table import SETS

KEY = jax.random.key(0)


def get_curves(ax):
    return {line.get_label(): np.array(line.get_data(), float).T for line in ax.lines}


def test_region_plots_the_boundary():
    boundary = pg.plot.region(pg.sets.L1Ball()).lines[0].get_xydata()
    np.testing.assert_allclose(abs(boundary).sum(1), 1, atol=1e-5)


def test_trajectory_shows_the_whole_set_and_each_projection():
    ax = pg.plot.trajectory(
        pg.sets.L2Ball(), [[0, 0], [0.6, 0.8]], proposals=[[1.5, 2]], loss=lambda w: w[0]
    )
    assert ax.get_ylim()[0] < -1 < 2 < ax.get_ylim()[1]
    np.testing.assert_array_equal(ax.collections[-1].get_segments(), [[[0.6, 0.8], [1.5, 2]]])
    np.testing.assert_array_equal(get_curves(ax)["end"], [[0.6, 0.8]])


def test_history_has_an_axis_for_the_violation():
    loss, violation = pg.plot.history({"a": [3, 2], "b": [1, 0]}, [0, 1e-7]).figure.axes
    assert list(get_curves(loss)) == ["a", "b"]
    np.testing.assert_array_equal(get_curves(violation)["violation"][:, 1], [0, 1e-7])


def test_bias_and_variance_match_the_closed_form():
    scores, losses, eps = np.array([0.0, 1.0, 0.5]), np.array([0, 1, 1]), [-1.0, -3.0]
    curves = get_curves(pg.plot.bias_variance(scores, 0, pg.oracles.Multiclass(), eps, key=KEY))
    true_gradient = softmax(scores) * (losses - softmax(scores) @ losses)
    for i, value in enumerate(eps):
        mean = (softmax(scores + value * losses) - softmax(scores)) / value
        expected = ((mean - true_gradient) ** 2).sum(), 2 * mean[0] / value - mean @ mean
        actual = curves["squared bias"][i, 1], curves["variance of one draw"][i, 1]
        np.testing.assert_allclose(
            actual, expected / (true_gradient @ true_gradient), rtol=0.15, atol=0.02
        )


@pytest.mark.parametrize(
    ("search_fn", "options"),
    [(pg.direct_policy_search, {"budget": 30}), (pg.direct_policy_beam_search, {"width": 9})],
    ids=["astar", "beam"],
)
def test_search_tree_has_a_node_for_each_step(search_fn, options):
    def search(key):
        def step_fn(key, position, action):
            return position + action, action, False

        return search_fn(key, lambda _: np.zeros(2), step_fn, 0, 50.0, horizon=3, **options)

    batch = jax.vmap(search)(jax.random.split(KEY, 2))
    with pytest.raises(ValueError, match="one search"):
        pg.plot.search_tree(batch)
    ax = pg.plot.search_tree(jax.tree.map(lambda x: x[1], batch))
    assert np.bincount(np.int32(ax.collections[-1].get_offsets()[:, 0])).tolist() == [1, 2, 4, 8]
    assert get_curves(ax)["direct: return 3"][-1].tolist() == [3, 7]


@pytest.mark.parametrize(
    ("plot_fn", "message"),
    [
        (lambda: pg.plot.trajectory(pg.sets.L2Ball(), np.ones((4, 3))), r"\[steps, 2\]"),
        (lambda: pg.plot.history(np.ones((4, 3))), r"must have shape \[steps\]"),
        (lambda: pg.plot.bias_variance([0, 1], 0, None, [-1, 1], key=KEY), "one sign"),
    ],
)
def test_invalid_arguments_raise(plot_fn, message):
    with pytest.raises(ValueError, match=message):
        plot_fn()


def test_reprs_fit_on_a_line():
    for instance in [case.set for case in SETS.values()] + [row[0] for row in ORACLES.values()]:
        assert len(repr(instance)) <= (120 if isinstance(instance, pg.sets.Intersection) else 100)
        assert "\n" not in repr(instance)
    box = pg.sets.Box([0, 1], {"w": np.ones((7, 2), np.float32)})
    assert repr(box) == "Box(lower=[0, 1], upper=<a tree of 1>)"
    assert repr(ORACLES["Regret-External"][0]) == (
        "Regret(solver=External(fn=solve_matching_with_scipy, score_ndim=2))"
    )
