"""A training run with every type of optimizer state.

`python -m tests.integration.checkpoint_run FILE` saves a fixture. Releases saved the files in
`checkpoints/`: they and this run's definition must not change.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import serialization

import projgrad as pg

X = np.sin(np.arange(48, dtype=np.float32) ** 2).reshape(12, 4)
RULES = {
    "kernel": pg.sets.L2Ball(0.2, per=-1),
    "gain": pg.sets.Box(0.9, 1.1),
    "mix": pg.Jointly(pg.sets.L1Ball(0.3)),
}
TX = optax.chain(
    pg.direct_loss_grad(pg.AdaptiveEps(-0.5), pg.oracles.Multiclass()),
    pg.constrain(optax.adam(0.05), RULES),
    pg.project_onto(lambda step: {"bias": pg.sets.LinfBall(0.01 * step.astype("float32"))}),
)


def initialize_run():
    zeros = np.zeros(3, np.float32)
    params = {"kernel": X[:4, :3] / 10, "gain": zeros + 1, "mix": {"a": zeros, "b": zeros}}
    params = jax.device_put(params | {"bias": zeros})
    return {"params": params, "state": TX.init(params)}


def _compute_scores(params):
    offset = params["bias"] + params["mix"]["a"] - 2 * params["mix"]["b"]
    return (X @ params["kernel"]) * params["gain"][None] + offset[None]


@jax.jit
def _train_step(run):
    params, labels = run["params"], X[:, :3].argmax(-1)
    scores, pullback = jax.vjp(_compute_scores, params)
    updates, state = TX.update(
        None, run["state"], params, scores=scores, pullback=pullback, targets=labels
    )
    return {"params": optax.apply_updates(params, updates), "state": state}


def train_ten_steps(run):
    for _ in range(10):
        run = _train_step(run)
    return run


if __name__ == "__main__":
    saved = train_ten_steps(initialize_run())
    Path(sys.argv[1]).write_bytes(
        serialization.to_bytes({"saved": saved, "later": train_ten_steps(saved)})
    )
