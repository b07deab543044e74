"""The highest-scoring dependency tree of a sentence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from projgrad._core.control_flow import scan
from projgrad._core.dtypes import compute_binary_scale
from projgrad._kernels.argmax import find_argmax
from projgrad.solvers._base import Solver, is_selectable
from projgrad.solvers._batch import set_nan


class _Path(NamedTuple):
    """A stack of contracted components, each of which has selected an arc from the next one."""

    depths: Array
    """`[n]`: the stack index of each word's component, or -1 if the word is unvisited."""
    depth: Array
    """The index of the top component."""
    target_depth: Array
    """Below `depth` while a cycle is being contracted, one merge in each step."""
    top: Array
    """`[2, n + 1]`: for each head, the reduced score of its best arc into the top component, and
    that arc's dependent."""
    stack: Array
    """`[n, 2, n + 1]`: the same for the components below."""


def _find_heads(scores: Array, is_word: Array) -> Array:
    """Return each word's head, for finite `scores`, in `2 n - 1` steps of linear cost.

    All words are contracted into one component before the root's arcs are considered, so exactly
    one of those is selected (Gabow and Tarjan 1984).
    """
    word_count = len(scores)
    words = jnp.arange(word_count, dtype=jnp.int32)

    def load_word(word: Array) -> Array:
        return jnp.stack([scores[word], jnp.full(word_count + 1, word, scores.dtype)])

    def contract(path: _Path, _: Array) -> tuple[_Path, tuple]:
        is_selecting, is_member = path.target_depth == path.depth, path.depths == path.depth
        is_candidate = is_word & ~is_member
        word = find_argmax(jnp.where(is_candidate, path.top[0, 1:], -jnp.inf))
        head = jnp.where(is_candidate.any(), word + 1, 0)
        score, dependent = path.top[:, head]
        top = path.top - jnp.stack([jnp.where(is_selecting, score, 0), 0 * score])[:, None]
        head_depth = jnp.where(path.depths[word] < 0, path.depth + 1, path.depths[word])
        target_depth = jnp.where(is_selecting & (head > 0), head_depth, path.target_depth)

        is_push, is_merge = target_depth > path.depth, target_depth < path.depth
        stack = path.stack.at[path.depth].set(top)
        below = stack[path.depth - is_merge.astype(jnp.int32)]
        top = jnp.where(is_push, load_word(word), jnp.where(below[:1] > top[:1], below, top))
        depth = path.depth + jnp.sign(target_depth - path.depth)
        depths = jnp.where(is_push & (words == word), depth, jnp.minimum(path.depths, depth))
        arc = is_selecting, is_member, dependent.astype(jnp.int32), head
        return _Path(depths, depth, target_depth, top, stack), arc

    def expand(heads: Array, arc: tuple) -> tuple[Array, None]:
        # An arc into a component stays unless a later arc that stays enters the same component.
        is_selected, is_member, dependent, head = arc
        is_kept = is_selected & ~(is_member & (heads >= 0)).any()
        return jnp.where(is_kept & (words == dependent), head, heads), None

    first, zero = is_word.argmax().astype(jnp.int32), jnp.int32(0)
    stack = jnp.zeros((word_count, 2, word_count + 1), scores.dtype)
    path = _Path(jnp.where(words == first, zero, -1), zero, zero, load_word(first), stack)
    _, arcs = scan(contract, path, jnp.arange(2 * word_count - 1))
    return scan(expand, jnp.full_like(words, -1), arcs, reverse=True)[0]


class Arborescence(Solver):
    """The dependency tree with the highest total score, with exactly one word under the root.

    The scores are `[..., n, n + 1]`: `scores[i, h]` is for word `i` having the head `h`, where
    head 0 is the root and head `j + 1` is word `j`, as in CoNLL-U. The result is each word's
    one-hot head, and the tree may be non-projective. `where` masks the words, `[..., n]`. With
    `Hamming`, the targets may be the head indices `[..., n]`. Time is quadratic in `n`.

    Raises:
        ValueError: If `scores` does not have one more column than rows.

    Examples:
        >>> Arborescence()([[5.0, 0.0, 1.0], [4.0, 3.0, 0.0]]).argmax(-1)
        Array([0, 1], dtype=int32)

    References:
        Tarjan, Finding optimum branchings, 1977.

        Gabow and Tarjan, Efficient algorithms for a family of matroid intersection problems, 1984.
    """

    one_per_row = True
    score_ndim = 2

    def share_mask(self, where: Array, batch_ndim: int) -> Array:
        if where.ndim != batch_ndim + 1 or where.shape[-1] == 1:
            return where
        is_word = where.astype(bool)
        is_head = jnp.concatenate([jnp.ones_like(is_word[..., :1]), is_word], -1)
        return is_word[..., None] & is_head[..., None, :]

    def check(self, scores: Array) -> None:
        super().check(scores)
        if scores.shape[-1] != scores.shape[-2] + 1:
            raise ValueError(
                "Arborescence needs scores [n, n + 1], with a row for each word, column 0 for the "
                f"root and a column for each word as a head, got {scores.shape=}."
            )

    @jax.jit
    def best(self, scores: Array) -> Array:
        is_valid, is_word = scores > -jnp.inf, is_selectable(scores.max(1))
        finite = jnp.where(is_valid, jnp.minimum(scores, jnp.finfo(scores.dtype).max), 0)
        finite *= compute_binary_scale(abs(finite).max(), -1)  # At most 1, or 4 near overflow.
        # One forbidden arc must outweigh any change in the other arcs.
        heads = _find_heads(jnp.where(is_valid, finite, -16.0 * len(scores)), is_word)
        tree = jax.nn.one_hot(heads, len(scores) + 1, dtype=bool)
        return set_nan((tree & is_valid).astype(scores.dtype), (tree & ~is_valid).any())
