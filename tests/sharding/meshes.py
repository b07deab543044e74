"""Meshes with each of JAX's axis types, and assertions on sharded trees."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding

AXIS_TYPES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit, "manual": AxisType.Explicit}


def make_mesh(axis_type):
    return jax.make_mesh((4, 2), ("data", "model"), (AXIS_TYPES[axis_type],) * 2)


def shard_tree(tree, mesh, spec):
    return jax.device_put(tree, NamedSharding(mesh, spec))


def assert_trees_close(actual, expected, tolerance=1e-5):
    def assert_leaves_close(a, b):
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = map(jax.random.key_data, (a, b))
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)

    jax.tree.map(assert_leaves_close, actual, expected)


def assert_sharded(tree, mesh, spec):
    for x in jax.tree.leaves(tree):
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim), x.sharding
