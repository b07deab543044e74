"""Every public function lowers for GPUs and TPUs, with no host callback."""

import re

import jax
import numpy as np
import optax
import pytest

import projgrad as pg
from tests.outputs import ORACLES
from tests.sets.table import SETS

SCORES, LABELS = np.float32([[0.1, 0.7, 0.2]]), np.array([[0, 1, 1]])


def export_module(fn, *arguments, platforms=("cuda", "tpu")):
    """Return StableHLO text. `jax.export` rejects callbacks and unstable custom calls."""
    text = jax.export.export(jax.jit(fn), platforms=platforms)(*arguments).mlir_module()
    assert not re.search(r"custom_call @\w*callback|stablehlo\.send", text)
    return text


@pytest.mark.parametrize("name", [name for name in SETS if "-" not in name])
def test_every_set_exports_with_full_precision_matmuls(name):
    constraint = SETS[name].set
    tx = pg.constrain(optax.sgd(0.1), constraint)

    def call_all_functions(x):
        return (
            jax.vjp(constraint.project, x)[1](x),
            pg.violation(x, constraint),
            tx.update(x, tx.init(x), x),
        )

    products = re.findall(
        r"stablehlo\.dot_general.*", export_module(call_all_functions, SETS[name].sample_input())
    )
    assert products or name not in ("Stiefel", "Span", "Polyhedron")
    assert all("[HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("constraint", [pg.sets.L2Ball(axis=1), pg.sets.Simplex(axis=1)], ids=repr)
def test_only_the_cpu_program_has_blocked_reductions(constraint, platform):
    x, tx = np.ones((3, 1024), np.float32), pg.constrain(optax.sgd(0.1), constraint)
    text = export_module(
        lambda x: (constraint.project(x), tx.update(x, tx.init(x), x)), x, platforms=[platform]
    )
    operand_shapes = re.findall(r"stablehlo\.reduce\(.* : \(tensor<((?:\d+x)*)", text)
    assert ("3x1024x" in operand_shapes) or platform == "cpu"
    # A blocked reduction splits the reduced axis into blocks, block entries and lanes.
    assert any(shape.count("x") > x.ndim + 1 for shape in operand_shapes) == (platform == "cpu")


@pytest.mark.parametrize("name", [name for name in ORACLES if not name.startswith("Regret")])
def test_every_oracle_and_solver_exports(name):
    oracle, target, outputs = ORACLES[name]

    def loss_fn(scores, eps):
        return pg.direct_loss(scores, target, oracle, eps, key=jax.random.key(0))

    arguments = jax.value_and_grad(loss_fn), jax.tree.map(np.float32, outputs[0][0]), 1.0
    if "External" in name:
        with pytest.raises(NotImplementedError, match="callback"):
            export_module(*arguments)
    else:
        assert "func.func" in export_module(*arguments)


def test_transformations_losses_and_search_export():
    solver, key = pg.solvers.TopK(2), jax.random.key(0)
    regret = pg.oracles.Regret(solver)
    tx = optax.chain(
        pg.direct_loss_grad(pg.AdaptiveEps(-1.0), regret, noise=pg.noise.Normal()),
        pg.project_onto(pg.sets.PerShard(pg.sets.L2Ball())),
    )

    def compute_total_loss(scores):
        actual = pg.direct_policy_search(
            key,
            lambda _: scores[0],
            lambda key, constraint, a: (constraint, a, False),
            0,
            1.0,
            horizon=2,
            budget=9,
        )
        layer = pg.differentiable_argmax(solver, -1.0, noise=pg.noise.SumOfGamma(k=2))
        return (
            pg.direct_policy_loss(lambda _: scores[0], actual, 1.0)
            + pg.perceptron_loss(scores, LABELS, regret)[0]
            + pg.structured_hinge_loss(scores, LABELS, regret)[0]
            + pg.ap_loss(scores, LABELS)[0]
            + layer(pg.project(scores, pg.sets.Simplex()), key)[0, 0]
        )

    def call_all_functions(x):
        extra = {"scores": x, "pullback": lambda c: (c,), "targets": LABELS, "key": key}
        return jax.grad(compute_total_loss)(x), tx.update(None, tx.init(x), x, **extra)

    assert "func.func" in export_module(call_all_functions, SCORES)
