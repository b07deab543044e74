"""Direct loss minimization: gradients for task losses that have none."""

from projgrad.direct._ap_loss import ap_loss
from projgrad.direct._eps import AdaptiveEps
from projgrad.direct._layer import differentiable_argmax
from projgrad.direct._loss import direct_loss
from projgrad.direct._margin import perceptron_loss, structured_hinge_loss
from projgrad.direct._transformation import DirectLossState, direct_loss_grad

__all__ = [
    "AdaptiveEps",
    "DirectLossState",
    "ap_loss",
    "differentiable_argmax",
    "direct_loss",
    "direct_loss_grad",
    "perceptron_loss",
    "structured_hinge_loss",
]
