"""Convex problems with constraints on outputs, with CVXPY's solutions."""

import functools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax

import projgrad as pg

SIZE, STEP_COUNT = 10, 3000
OPTIMIZERS = {
    "Adam": lambda decay: optax.adam(lambda step: 0.03 * decay(step)),
    "Slow Adam": lambda decay: optax.adam(lambda step: 0.004 * decay(step)),
    "Lion": lambda decay: optax.lion(lambda step: 0.01 * decay(step), weight_decay=0.0),
    "SGD": lambda decay: optax.sgd(0.05),
    "Momentum SGD": lambda decay: optax.sgd(0.01, momentum=0.9),
}


def compute_values(x, rows):
    """Return the outputs, for a JAX or a CVXPY variable."""
    return {"norm": (x**2).sum(), "floor": rows[:4] @ x, "level": rows[4] @ x, "band": rows[5:] @ x}


def make_lagrangian(scale):
    return pg.Lagrangian(
        upper_bounds={"norm": 3.0 * scale, "band": 0.5 * scale},
        lower_bounds={"floor": 0.2 * scale, "band": -0.5 * scale},
        targets={"level": 1.0 * scale},
    )


@functools.cache
def solve_reference(seed):
    """Return the problem's data, CVXPY's solution and the multiplier of the norm."""
    rng = np.random.default_rng(seed)
    weights, center = rng.uniform(0.3, 3, SIZE), rng.normal(size=SIZE)
    rows, x = rng.normal(size=(7, SIZE)), cp.Variable(SIZE)
    v = compute_values(x, rows)
    constraints = [v["norm"] <= 3, v["floor"] >= 0.2, v["level"] == 1, cp.abs(v["band"]) <= 0.5]
    cp.Problem(cp.Minimize(weights @ (x - center) ** 2 / 2), constraints).solve(cp.CLARABEL)
    return (weights, center, rows), x.value, float(np.squeeze(constraints[0].dual_value))


def train(tx, lagrangian, compute_outputs, x, step_count=STEP_COUNT):
    """Minimize with `compute_outputs(x, step) -> (loss, values)`. Return `x` and the dual state."""

    def compute_loss(x, dual_state, step):
        loss, values = compute_outputs(x, step)
        return loss + lagrangian.compute_penalty(dual_state, values), values

    def take_step(carry, step):
        x, state, dual_state = carry
        gradient, values = jax.grad(compute_loss, has_aux=True)(x, dual_state, step)
        updates, state = tx.update(gradient, state, x)
        return (optax.apply_updates(x, updates), state, lagrangian.update(dual_state, values)), None

    carry = x, tx.init(x), lagrangian.init(compute_outputs(x, 0)[1])
    return jax.lax.scan(take_step, carry, jnp.arange(step_count))[0][::2]


def measure(optimizer, seeds, scales, loss_scale=1.0):
    """Return the largest error of an entry and of the norm's multiplier, each `[scale, seed]`."""
    tx = OPTIMIZERS[optimizer](optax.cosine_decay_schedule(1.0, STEP_COUNT))
    if "SGD" in optimizer:
        tx = optax.chain(optax.scale(1 / loss_scale), tx)

    def run(scale, data):
        weights, center, rows = data

        def compute_outputs(x, _):
            values = jax.tree.map(lambda value: scale * value, compute_values(x, rows))
            return loss_scale * weights @ (x - center) ** 2 / 2, values

        x, state = train(tx, make_lagrangian(scale), compute_outputs, jnp.zeros(SIZE))
        return x, state.multipliers["norm"] * scale / loss_scale

    data, solutions, multipliers = zip(*map(solve_reference, seeds), strict=True)
    data = jax.tree.map(lambda *parts: jnp.array(parts), *data)
    run_all = jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))
    x, multiplier = map(np.asarray, run_all(jnp.array(scales), data))
    return abs(x - np.array(solutions)).max(-1), abs(multiplier - np.array(multipliers))
