"""An epoch of shortest-path training against PyEPO's SPO+. Requires `pyepo` and `ortools`."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

import projgrad as pg
from benchmarks.harness.sections import Config, Row, at_least
from benchmarks.harness.timing import time_call, time_compile
from benchmarks.quality import paths

DATA_FILES = paths.DATA_FILES
COLUMNS = {
    "Loss": "{loss}",
    "Epoch": "{seconds:duration}",
    "PyEPO's SPO+": "{peer_seconds:duration}",
    "Speedup": "{speedup:ratio}",
    "Compile (s)": "{compile_seconds:.1f}",
}
LEARNING_RATE, EPS = 0.01, -10.0


def _time_pyepo(features: np.ndarray, costs: np.ndarray, edges: np.ndarray) -> float:
    """Return the training time with OR-Tools, excluding the solution of the true costs."""
    import pyepo
    import torch
    from pyepo.model.ort import shortestPathModel

    model = shortestPathModel((5, 5))
    np.testing.assert_array_equal(model.arcs, edges)
    dataset = pyepo.data.dataset.optDataset(model, features, costs)
    loader = torch.utils.data.DataLoader(dataset, paths.BATCH_SIZE, shuffle=True, drop_last=True)
    weights = torch.zeros(features.shape[1], costs.shape[1], requires_grad=True)
    adam, loss_fn = torch.optim.Adam([weights], LEARNING_RATE), pyepo.func.SPOPlus(model)

    def train_model() -> None:
        for _ in range(paths.EPOCH_COUNT):
            for batch_features, *targets in loader:
                adam.zero_grad()
                loss_fn(batch_features @ weights, *targets).backward()
                adam.step()

    return time_call(train_model)[1]


def generate_rows(config: Config) -> Iterator[Row]:
    features, costs, edges = paths.load_task(config)
    data = features[: paths.TRAIN_SIZE], costs[: paths.TRAIN_SIZE]
    arguments = data, LEARNING_RATE, EPS, jax.random.key(0)
    peer_seconds = _time_pyepo(*data, edges)
    for name, loss_fn in paths.make_losses(pg.solvers.BestPath(edges, 0, 24)).items():
        if not config.is_selected(name):
            continue
        executable, compile_seconds = time_compile(
            functools.partial(paths.train_model, loss_fn), *arguments
        )
        seconds = np.median([time_call(executable, *arguments)[1] for _ in range(5)])
        yield {
            "loss": name,
            "seconds": seconds / paths.EPOCH_COUNT,
            "peer_seconds": peer_seconds / paths.EPOCH_COUNT,
            "speedup": peer_seconds / seconds,
            "compile_seconds": compile_seconds,
            "targets": {"speedup": at_least(20 if name == "direct" else None)},
        }
