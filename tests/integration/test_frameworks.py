"""Constraints and direct losses in Flax NNX, Linen and Equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import projgrad as pg
from tests.reference import compute_norm

X = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
LABELS, ORACLE, STEP_COUNT = X[:, :3].argmax(-1), pg.oracles.Multiclass(), 80
RULES = {"kernel": pg.sets.L2Ball(0.8, per=-1)}
parametrize_gradient_source = pytest.mark.parametrize("use_direct_loss_grad", [False, True])


def compute_error_rate(scores):
    return pg.direct_loss(scores, LABELS, ORACLE, -3.0).mean()


def make_optimizer(use_direct_loss_grad, rules=RULES):
    tx = pg.constrain(optax.adam(0.05), rules)
    return optax.chain(pg.direct_loss_grad(-3.0, ORACLE), tx) if use_direct_loss_grad else tx


def assert_trained(scores, *kernels):
    assert compute_error_rate(scores) < 0.1
    for kernel in kernels:
        assert 0.79 < compute_norm(kernel, 2, 0).max() <= 0.8


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.norm = nnx.Linear(4, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
        self.dropout, self.out = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(16, 3, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


@parametrize_gradient_source
def test_nnx_with_batch_statistics_and_dropout(use_direct_loss_grad):
    model = Network(nnx.Rngs(0))
    nnx.update(model, pg.project(nnx.state(model, nnx.Param), RULES))
    optimizer = nnx.Optimizer(model, make_optimizer(use_direct_loss_grad), wrt=nnx.Param)

    @nnx.jit
    def train_step(model, optimizer):
        if not use_direct_loss_grad:
            return optimizer.update(
                model, nnx.grad(lambda model: compute_error_rate(model(X)))(model)
            )
        graph, params, other_state = nnx.split(model, nnx.Param, ...)

        def forward(params):
            local = nnx.merge(graph, params, other_state, copy=True)
            return local(X), nnx.state(local, nnx.Not(nnx.Param))

        scores, pullback, other_state = jax.vjp(forward, nnx.as_pure(params), has_aux=True)
        nnx.update(model, other_state)
        return optimizer.update(model, {}, scores=scores, pullback=pullback, targets=LABELS)

    for _ in range(STEP_COUNT):
        train_step(model, optimizer)
    assert model.dropout.rngs.count[...] == STEP_COUNT
    assert model.norm.mean[...].any()
    assert pg.violation(nnx.state(model, nnx.Param), RULES) == 0
    model.eval()
    assert_trained(model(X), model.hidden.kernel[...], model.out.kernel[...])


def test_linen_with_partitioned_parameters():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
    model = nn.Sequential([nn.Dense(16, kernel_init=init), nn.relu, nn.Dense(3, kernel_init=init)])
    params = pg.project(model.init(jax.random.key(0), X)["params"], RULES)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=make_optimizer(False))
    specs = nn.get_partition_spec(pg.constrain(optax.sgd(0.1), pg.sets.L1Ball()).init(params))
    assert specs.multipliers["layers_0"]["kernel"] == jax.P(None, "model")

    @jax.jit
    def train_step(state):
        gradient = jax.grad(lambda p: compute_error_rate(model.apply({"params": p}, X)))(
            state.params
        )
        return state.apply_gradients(grads=gradient)

    for _ in range(STEP_COUNT):
        state = train_step(state)
    kernels = (layer["kernel"].value for layer in state.params.values())
    assert_trained(model.apply({"params": state.params}, X), *kernels)
    with pytest.raises(ValueError, match=r"first.*chain"):
        train_step(TrainState.create(apply_fn=model.apply, params=params, tx=make_optimizer(True)))


@parametrize_gradient_source
def test_equinox_with_filtered_trees(use_direct_loss_grad):
    rules = {"weight": pg.sets.L2Ball(0.8, per=0)}  # Equinox stores [out, in].
    model = pg.project(eqx.nn.MLP(4, 3, 16, 1, key=jax.random.key(0)), rules)
    tx = make_optimizer(use_direct_loss_grad, rules)

    @eqx.filter_jit
    def train_step(model, state):
        params = eqx.filter(model, eqx.is_inexact_array)
        if use_direct_loss_grad:
            scores, pullback = eqx.filter_vjp(lambda model: jax.vmap(model)(X), model)
            extra_args = {"scores": scores, "pullback": pullback, "targets": LABELS}
            updates, state = tx.update(None, state, params, **extra_args)
        else:
            gradient = eqx.filter_grad(lambda model: compute_error_rate(jax.vmap(model)(X)))(model)
            updates, state = tx.update(gradient, state, params)
        return eqx.apply_updates(model, updates), state

    state = tx.init(eqx.filter(model, eqx.is_inexact_array))
    for _ in range(STEP_COUNT):
        model, state = train_step(model, state)
    assert_trained(jax.vmap(model)(X), *(layer.weight.T for layer in model.layers))


def test_tree_map_params_finds_the_multipliers():
    params = {"kernel": jnp.zeros((4, 3)), "bias": jnp.zeros(3)}
    tx = optax.chain(
        pg.constrain(optax.adam(0.1), {"kernel": pg.sets.L1Ball()}), pg.project_onto(RULES)
    )
    labels = optax.tree_map_params(
        tx, lambda _: "parameter", tx.init(params), transform_non_params=lambda _: "other"
    )
    assert labels[0].multipliers == {"kernel": "parameter", "bias": optax.MaskedNode()}
    assert set(jax.tree.leaves((labels[0].groups, labels[1]))) == {"other"}
