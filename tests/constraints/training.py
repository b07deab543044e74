"""A training loop for the tests."""

import jax
import optax

import projgrad as pg


def _view_as_bits(x):
    # On a CPU, XLA copies a whole bfloat16 history each time that it adds a row. It may also skip
    # the rounding of a value that is cast to float32.
    return x.view("uint16") if x.dtype == "bfloat16" else x


def train(tx, params, gradient_fn, step_count, *, history=False):
    """Apply `tx` to `gradient_fn(params, step)`. Return the final parameters, or their history."""

    def body_fn(carry, step):
        params, state = carry
        updates, state = tx.update(gradient_fn(params, step), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), jax.tree.map(_view_as_bits, params) if history else None

    steps = jax.numpy.arange(step_count)
    (params, _), path = jax.lax.scan(body_fn, (params, tx.init(params)), steps)
    return jax.tree.map(lambda bits, x: bits.view(x.dtype), path, params) if history else params


def sample_noise(step, like, seed=0):
    return jax.random.normal(jax.random.fold_in(jax.random.key(seed), step), like.shape)


def chain_with_projection(optimizer, constraints):
    """Return `optimizer` followed by `project_onto`. The signature is that of `constrain`."""
    return optax.chain(optimizer, pg.project_onto(constraints))
