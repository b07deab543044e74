"""Train on the 0-1 loss under constraints, with the batch and the weights sharded over devices.

One process:    python examples/sharded.py
Two processes:  python examples/sharded.py --coordinator HOST:PORT --processes 2 --rank RANK

With no accelerator, JAX_NUM_CPU_DEVICES=4 simulates four devices on the CPU.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, P

import projgrad as pg

STEP_COUNT, BATCH_SIZE, FEATURE_COUNT, HIDDEN_SIZE, CLASS_COUNT = 60, 256, 16, 64, 4

SPECS = {"hidden": P(None, "model"), "output": P("model", None)}
rules = {"hidden": pg.sets.L2Ball(1.0, per=-1), "output": pg.sets.L1Ball(60.0)}
tx = pg.constrain(optax.adam(0.03), rules)


def compute_error_rate(params: dict[str, Array], x: Array, labels: Array) -> Array:
    hidden = jnp.tanh(x @ params["hidden"])
    scores = jnp.matmul(hidden, params["output"], out_sharding=P("data"))
    return pg.direct_loss(scores, labels, pg.oracles.Multiclass(), eps=-3.0).mean()


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(params: dict[str, Array], state: optax.OptState, x: Array, labels: Array) -> tuple:
    loss, gradient = jax.value_and_grad(compute_error_rate)(params, x, labels)
    updates, state = tx.update(gradient, state, params)
    return optax.apply_updates(params, updates), state, loss


def train() -> tuple[dict[str, Array], Array]:
    # Every process samples the same data, and keeps only the shards of its devices.
    rng = np.random.default_rng(0)

    def sample_normal(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype(np.float32)

    teacher_weights = sample_normal(FEATURE_COUNT, CLASS_COUNT)
    params = {
        "hidden": sample_normal(FEATURE_COUNT, HIDDEN_SIZE) / 4,
        "output": sample_normal(HIDDEN_SIZE, CLASS_COUNT) / 8,
    }
    params = pg.project(jax.device_put(params, SPECS), rules)
    state = tx.init(params)
    for _ in range(STEP_COUNT):
        x = sample_normal(BATCH_SIZE, FEATURE_COUNT)
        batch = jax.device_put((x, (x @ teacher_weights).argmax(-1)), P("data"))
        params, state, loss = jax.block_until_ready(train_step(params, state, *batch))
    return params, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", help="the address of rank 0")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--save", type=Path, help="an .npz file for the weights")
    options = parser.parse_args()
    if options.processes > 1:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.rank,
            coordinator_bind_address=options.coordinator,
        )

    model_axis_size = 1 if jax.device_count() % 2 else 2
    with jax.set_mesh(
        jax.make_mesh((model_axis_size, jax.device_count() // model_axis_size), ("model", "data"))
    ):
        params, loss = train()
        violation, replicated_params = (
            pg.violation(params, rules),
            jax.sharding.reshard(params, P()),
        )
    if options.rank == 0:
        print(f"Devices:         {jax.device_count()}")
        print(f"Last error rate: {loss:.1%}")
        print(f"Violation:       {violation:g}")
        if options.save:
            np.savez(options.save, **replicated_params)


if __name__ == "__main__":
    main()
