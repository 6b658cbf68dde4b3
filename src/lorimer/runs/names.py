"""This module declares the stages and their order, once, for both drivers and both orchestrators."""

from typing import Literal, get_args

# What a run is for. Each goal takes only some of the stages.
Goal = Literal["train", "evaluate", "synthesize"]
GOALS: tuple[Goal, ...] = get_args(Goal)

FIRST_STAGE = "start"
LAST_STAGE = "publish"

# Each stage of a round, with those that it waits for. Rollout and train run side by side.
ROUND_STAGES: dict[str, tuple[str, ...]] = {
    "curriculum": (),
    "synthesis": ("curriculum",),
    "rollout": ("synthesis",),
    "train": ("synthesis",),
    "evaluate": ("rollout", "train"),
}
# By goal, the stages that come between the first stage and the rounds.
SETUP_STAGES: dict[Goal, tuple[str, ...]] = {
    "train": ("prepare", "warm-start", "probe"),
    "evaluate": ("prepare",),
    "synthesize": ("prepare", "probe"),
}
# By goal, the stages of each round.
ROUND_STAGES_BY_GOAL: dict[Goal, tuple[str, ...]] = {
    "train": tuple(ROUND_STAGES),
    "evaluate": (),
    "synthesize": ("curriculum", "synthesis"),
}
# By goal, the stages that come after the rounds.
FINAL_STAGES: dict[Goal, tuple[str, ...]] = {
    "train": ("judge", LAST_STAGE),
    "evaluate": (LAST_STAGE,),
    "synthesize": (LAST_STAGE,),
}
STAGES = (FIRST_STAGE, *SETUP_STAGES["train"], *ROUND_STAGES, *FINAL_STAGES["train"])
