"""Train a Flax network on the 0-1 loss of scikit-learn's digits, with a max-norm constraint.

python examples/digits.py [--plot build/digits.png]
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import projgrad as pg

BATCH_SIZE = 64
RADIUS = 2.0

model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])
rules = {"kernel": pg.sets.L2Ball(RADIUS, per=-1)}  # Each unit's incoming weights.
tx = optax.chain(
    pg.direct_loss_grad("auto", pg.oracles.Multiclass()),
    pg.constrain(optax.adam(optax.cosine_decay_schedule(1e-2, 1300)), rules),
)


@jax.jit
def train_step(params: optax.Params, state: optax.OptState, x: Array, labels: Array) -> tuple:
    scores, pullback = jax.vjp(lambda p: model.apply(p, x), params)
    updates, state = tx.update(
        None, state, params, scores=scores, pullback=pullback, targets=labels
    )
    params = optax.apply_updates(params, updates)
    return params, state, pg.violation(params, rules)


def save_plot(path: Path, errors: np.ndarray, norms: np.ndarray) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs = np.arange(1, len(errors) + 1)
    left.plot(epochs, 100 * errors, label=["train", "test"])
    left.set(title="Task loss", xlabel="epoch", ylabel="errors (%)", ylim=(0, 10))
    right.plot(epochs, norms, label=["hidden layer", "output layer"])
    right.axhline(RADIUS, color="gray", linestyle=":", label="limit")
    right.set(title="Constraint", xlabel="epoch", ylabel="largest norm of a unit's weights")
    left.legend()
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", type=Path, default=Path("build/digits.png"))
    plot = parser.parse_args().plot

    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x / 16, y, test_size=0.25, stratify=y, random_state=0)
    params = pg.project(model.init(jax.random.key(0), x[:1]), rules)
    state = tx.init(params)

    rng, errors, norms, max_violation = np.random.default_rng(0), [], [], 0.0
    for _ in (progress_bar := trange(60, unit="epoch")):
        for batch in rng.choice(len(x), (len(x) // BATCH_SIZE, BATCH_SIZE), replace=False):
            params, state, violation = train_step(params, state, x[batch], y[batch])
            max_violation = np.maximum(max_violation, violation)
        splits = (x, y), (x_test, y_test)
        errors.append([np.mean(model.apply(params, a).argmax(-1) != b) for a, b in splits])
        layers = params["params"].values()
        norms.append([np.linalg.norm(layer["kernel"], axis=0).max() for layer in layers])
        progress_bar.set_postfix(train_error=f"{errors[-1][0]:.1%}")

    save_plot(plot, np.array(errors), np.array(norms))
    print(f"Test accuracy:   {1 - errors[-1][1]:.1%}")
    print(f"Worst violation: {max_violation:g}")
    print(f"Plot:            {plot}")


if __name__ == "__main__":
    main()
