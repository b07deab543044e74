"""Direct policy gradients: a search for better trajectories, and the gradient toward them."""

from projgrad.policy._astar import direct_policy_search
from projgrad.policy._beam import direct_policy_beam_search
from projgrad.policy._loss import direct_policy_loss
from projgrad.policy._trajectory import BeamSearchResult, SearchResult, SearchTree, Trajectory

__all__ = [
    "BeamSearchResult",
    "SearchResult",
    "SearchTree",
    "Trajectory",
    "direct_policy_beam_search",
    "direct_policy_loss",
    "direct_policy_search",
]
