"""Xminigrid's DoorKey as a search environment: pick up a key, unlock a door, reach the goal."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from xminigrid.core.constants import Tiles
from xminigrid.envs.minigrid import doorkey
from xminigrid.types import TimeStep

OBSERVED_TILES = (
    Tiles.WALL,
    Tiles.KEY,
    Tiles.DOOR_LOCKED,
    Tiles.DOOR_CLOSED,
    Tiles.DOOR_OPEN,
    Tiles.GOAL,
)
HIDDEN_SIZE, ACTION_COUNT, VIEW_SIZE = 64, 6, 7


@dataclass(frozen=True)
class DoorKey:
    """The goal's reward is 1. Xminigrid's time penalty is applied per step, as 0.9 / horizon."""

    side: int
    horizon: int

    def _make_environment(self) -> tuple:
        env = doorkey.DoorKey()
        return env, env.default_params(height=self.side, width=self.side)

    def reset(self, key: Array) -> TimeStep:
        env, params = self._make_environment()
        return env.reset(params, key)

    def step(self, key: Array, state: TimeStep, action: Array) -> tuple[TimeStep, Array, Array]:
        env, params = self._make_environment()
        state = env.step(params, state, action)
        return state, state.last() - 0.9 / self.horizon, state.last()

    def step_with_terminal_reward(
        self, key: Array, state: TimeStep, action: Array
    ) -> tuple[TimeStep, Array, Array]:
        """Defer the time penalty, which would keep a search with no bound near the root."""
        state, _, done = self.step(key, state, action)
        return state, state.reward, done

    def compute_bound(self, state: TimeStep) -> Array:
        """Return an upper bound on the return, from the remaining Manhattan distance."""
        tiles, agent = state.state.grid[..., 0], state.state.agent

        def find_position(mask: Array) -> Array:
            return jnp.stack(jnp.divmod(mask.argmax(), self.side))

        def compute_distance(a: Array, b: Array) -> Array:
            return abs(a - b).sum()

        is_locked_door, position = tiles == Tiles.DOOR_LOCKED, agent.position
        door = jnp.where(is_locked_door.any(), find_position(is_locked_door), position)
        # Picking up the key from an adjacent cell and unlocking the door each take one step.
        adjacent_cells = find_position(tiles == Tiles.KEY)[None] + jnp.array(
            [[0, 1], [1, 0], [0, -1], [-1, 0]]
        )
        steps_via_key = (
            1
            + jax.vmap(
                lambda cell: compute_distance(position, cell) + compute_distance(cell, door)
            )(adjacent_cells).min()
        )
        needs_key = is_locked_door.any() & (agent.pocket[0] != Tiles.KEY)
        steps = (
            jnp.where(needs_key, steps_via_key, compute_distance(position, door))
            + is_locked_door.any()
        )
        return 1 - 0.9 * (steps + compute_distance(door, jnp.full(2, self.side - 2))) / self.horizon


def init_policy(key: Array) -> dict:
    input_size = VIEW_SIZE * VIEW_SIZE * len(OBSERVED_TILES) + 1
    input_kernel = jax.random.normal(key, (input_size, HIDDEN_SIZE)) * 0.3
    return {
        "in": input_kernel,
        "bias": jnp.zeros(HIDDEN_SIZE),
        "out": jnp.zeros((HIDDEN_SIZE, ACTION_COUNT)),
    }


def compute_logits(params: dict, state: TimeStep) -> Array:
    """Apply a one-hidden-layer network to the agent's view and to whether it holds the key."""
    view = state.observation[..., :1] == jnp.array(OBSERVED_TILES)[None, None]
    inputs = jnp.append(view, state.state.agent.pocket[0] == Tiles.KEY).astype(jnp.float32)
    return jax.nn.relu(inputs @ params["in"] + params["bias"]) @ params["out"]
