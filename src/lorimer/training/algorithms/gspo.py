"""This module holds GSPO (arXiv 2507.18071), which is GRPO with one probability ratio for a whole reply."""

from typing import TYPE_CHECKING

from lorimer.training.algorithms.grpo import GRPO

if TYPE_CHECKING:
    from torch import Tensor


class GSPO(GRPO):
    """GSPO gives each token the geometric mean of the ratios in its reply.

    This suits a mixture of experts. When the engine and the trainer route a token to different experts,
    that token's own ratio can be far off.
    """

    name = "gspo"
    default_clip = (3e-4, 4e-4)
    default_average = "episode"

    def pool_log_ratios(self, log_ratios: "Tensor", reply_ids: "Tensor") -> "Tensor":
        replies, reply_of_token = reply_ids.unique(return_inverse=True)
        sums = log_ratios.new_zeros(len(replies)).index_add(0, reply_of_token, log_ratios)
        means: Tensor = sums / reply_of_token.bincount()
        return means[reply_of_token]
