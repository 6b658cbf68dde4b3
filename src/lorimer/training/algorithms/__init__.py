'''This package holds the RL algorithms, one small file each. Start with base.py, and then read grpo.py.

An algorithm turns rewards into advantages, and may change how the loss is pooled, clipped and averaged.
The trainer does the rest for every algorithm: packing, importance weights, the KL term and ranks.

Adding an algorithm takes two files.

1. Write a subclass of `Algorithm` in a new file here. For RLOO, rloo.py would be:

       """This module holds RLOO, whose baseline is the mean reward of a group's other episodes."""

       from collections.abc import Sequence

       from lorimer.training.algorithms.base import Algorithm


       class RLOO(Algorithm):
           name = "rloo"

           def compute_advantages(
               self, group_rewards: Sequence[float], batch_rewards: Sequence[float]
           ) -> list[float]:
               total = sum(group_rewards)
               others = len(group_rewards) - 1
               return [reward - (total - reward) / others for reward in group_rewards]

2. Import the class in registry.py, and add it to `_CLASSES` there.

`train.algorithm = "rloo"` now selects it, and `pytest tests/training/test_algorithm_contract.py` tests it
along with the others. That test checks only what all algorithms share. Test your formula in
tests/training/test_algorithms.py, and tell users of it in the table in docs/reference/training.md.

Loading a config imports these files, and must stay quick. So import torch only inside a method, or under
`TYPE_CHECKING` for annotations, as ppo.py does.
'''
