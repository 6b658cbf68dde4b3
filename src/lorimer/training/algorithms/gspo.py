"""GSPO (arXiv 2507.18071): one ratio for a whole reply, the geometric mean of its tokens' ratios.

When an engine and a trainer send a token to different experts, its own ratio can be far off.
"""

from torch import Tensor

CLIP = (3e-4, 4e-4)


def reply_means(log_ratios: Tensor, replies: Tensor) -> Tensor:
    """For each token, the mean over the tokens that have its number in `replies`."""
    numbers, index = replies.unique(return_inverse=True)
    sums = log_ratios.new_zeros(len(numbers)).index_add(0, index, log_ratios)
    means: Tensor = sums / index.bincount()
    return means[index]
