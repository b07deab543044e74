import jax
import jax.numpy as jnp
import numpy as np
import pytest

import projgrad as pg
from projgrad.noise import Off
from projgrad.oracles import Multiclass


def make_scores(*values):
    """Scores in which class 0 leads the label, 1, by these margins."""
    return jnp.stack([jnp.float32(np.array(values)), jnp.zeros(len(values))], 1)


def run_updates(eps, batches, noise):
    tx = pg.direct_loss_grad(eps, Multiclass(), noise=noise)

    def step(state, scores):
        labels = np.ones(len(scores))
        _, state = tx.update(None, state, scores=scores, pullback=lambda g: (g,), targets=labels)
        return state, state

    return jax.lax.scan(step, tx.init(None), jnp.stack(batches))[1]


@pytest.mark.parametrize(
    ("values", "target_fraction", "eps", "fraction"),
    [
        ((0.5, 3, 50, 900), 0.25, -1, 0.25),
        ((0.5, 3, 50, 900), 0.5, -4, 0.5),
        ((0.5, 3, 50, 900), 1, -1024, 1),
        ((3, -1, -1, -1), 0.5, -4, 0.25),  # Three are right, so no eps changes them.
        ((-1, -1, -1, -1), 0.5, -1, 0),
    ],
)
def test_adaptive_eps_stops_at_the_target_or_maximum_fraction(
    values, target_fraction, eps, fraction
):
    state = run_updates(pg.AdaptiveEps(-1, target_fraction), [make_scores(*values)], Off())
    assert (state.eps, state.changed_fraction) == (eps, fraction)


def test_adaptive_eps_tracks_the_scale_of_the_scores():
    values = np.random.default_rng(0).uniform(1, 2, 64)
    sizes = [1.0] * 10 + [1000.0] * 10 + [1.0] * 50
    state = run_updates(
        pg.AdaptiveEps(-0.01), [make_scores(*size * values) for size in sizes], Off()
    )
    assert (state.changed_fraction >= 0.5).all()
    assert (abs(state.eps[np.array([9, 19, -1])]) < np.float32([4, 4000, 4])).all()


def test_adaptive_eps_is_constant_for_the_closed_form_with_small_margins():
    assert run_updates(pg.AdaptiveEps(-3), [make_scores(1, 2)] * 3, None).eps.tolist() == [-3] * 3


def test_closed_form_does_not_count_a_negligible_gradient_as_changed():
    scores = make_scores(50, 1)
    assert run_updates(-3.0, [scores], None).changed_fraction == 0.5
    assert run_updates(-1e-9, [scores], None).changed_fraction == 0.5
    assert run_updates(pg.AdaptiveEps(-1.0, 1), [scores], None).eps == -64


def test_adaptive_eps_gives_a_gradient_for_large_ranking_margins():
    def gradient(eps):
        oracle = pg.oracles.AveragePrecision()
        return jax.jit(jax.grad(lambda s: pg.direct_loss(s, [1, 0], oracle, eps)))(
            jnp.array([50.0, 0])
        )

    assert not gradient(1.0).any()
    assert gradient(pg.AdaptiveEps(1.0)).tolist() == [-2 / 256, 2 / 256]


@pytest.mark.parametrize("arguments", [(0,), ("1",), (-1, 0), (-1, 1.5)])
def test_invalid_arguments_raise(arguments):
    with pytest.raises(ValueError, match=r"eps must be|share must be"):
        pg.AdaptiveEps(*arguments)
