"""The optional members of an oracle. An oracle implements a protocol by having its member.

Only `solve` is required: see `pg.oracles.Oracle`. Every method but `check` and `share_mask`
receives one example, with `-inf` as the score of padding.
"""

from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from jax import Array

from projgrad._core.pytrees import PyTree

__all__ = [
    "AutoEpsRule",
    "HasAutoEpsRule",
    "HasDefaultNoise",
    "HasPaddingTarget",
    "HasScoreNdim",
    "SupportsCandidateLosses",
    "SupportsCheck",
    "SupportsContext",
    "SupportsIsDefined",
    "SupportsLossScale",
    "SupportsShareMask",
    "SupportsTruth",
]


@runtime_checkable
class HasScoreNdim(Protocol):
    """An oracle whose scores for one example are not a vector."""

    score_ndim: Any
    """The rank of one example's scores, or a tree of ranks if the scores are a tree."""


@runtime_checkable
class HasDefaultNoise(Protocol):
    """An oracle whose default noise is not `Gumbel()`."""

    default_noise: Any
    """The noise that `noise=None` selects, from `pg.noise`."""


@runtime_checkable
class HasPaddingTarget(Protocol):
    """An oracle for which 0 is not a valid target."""

    padding_target: int
    """The value that replaces padded targets."""


@runtime_checkable
class SupportsCandidateLosses(Protocol):
    """An oracle whose outputs are single entries. Gumbel noise then has a closed form."""

    def candidate_losses(self, scores: Array, target: PyTree) -> Array:
        """Return the task loss of each entry of `scores`."""


@runtime_checkable
class SupportsTruth(Protocol):
    """An oracle that `perceptron_loss` and `structured_hinge_loss` accept."""

    def truth(self, scores: PyTree, target: PyTree) -> PyTree:
        """Return the features of the true output, in the shape of `scores`."""


@runtime_checkable
class SupportsCheck(Protocol):
    """An oracle that validates its input."""

    def check(self, scores: PyTree, targets: PyTree) -> None:
        """Raise `ValueError` if the batch of `scores` and `targets` is malformed."""


@runtime_checkable
class SupportsShareMask(Protocol):
    """An oracle or a solver whose scores have parts that need different masks."""

    def share_mask(self, where: Array, batch_ndim: int) -> PyTree:
        """Return the mask of each part of the scores, given one mask `where` for all parts."""


@runtime_checkable
class SupportsContext(Protocol):
    """An oracle or a solver that takes per-example data through `context=`."""

    def with_context(self, context: PyTree) -> Self:
        """Return a copy that solves the problem of one example's `context`."""


@runtime_checkable
class SupportsIsDefined(Protocol):
    """An oracle whose metric is undefined for some targets, such as a list with no positive."""

    def is_defined(self, scores: PyTree, target: PyTree) -> Array:
        """Return whether `direct_loss_grad` counts this example. If not, its loss must be 0."""


class AutoEpsRule(NamedTuple):
    """The settings that `eps="auto"` uses for an oracle."""

    score_scale: float = 2.0
    """The spread to which the scores are normalized, in the units of the noise."""
    eps: float = -4.0
    """The eps for those scores, which is divided by the oracle's `loss_scale`."""
    central: bool = False
    """Whether to use the central difference."""
    is_centered: bool = True
    """Whether the spread is measured from the mean. It is false if 0 is a decision threshold."""
    oracle: Any = None
    """An oracle with the same loss that replaces this one."""


@runtime_checkable
class HasAutoEpsRule(Protocol):
    """An oracle with its own settings for `eps="auto"`.

    Without this member or `loss_scale`, the scale of the loss is measured for each example: from
    `candidate_losses`, or else from two more solves.
    """

    auto_eps_rule: AutoEpsRule


@runtime_checkable
class SupportsLossScale(Protocol):
    """An oracle that declares the scale of its loss, for `eps="auto"`."""

    def loss_scale(self, scores: PyTree, target: PyTree) -> Array:
        """Return the typical change in the loss from replacing one selected entry with another."""
