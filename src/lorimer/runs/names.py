"""The stages and their edges, for every runner."""

from typing import Literal, get_args

Goal = Literal["train", "evaluate", "synthesize"]
GOALS: tuple[Goal, ...] = get_args(Goal)

FIRST_STAGE = "start"
LAST_STAGE = "publish"

# Each stage of a round, with those it waits for. Rollout and train run side by side.
ROUND_STAGES: dict[str, tuple[str, ...]] = {
    "curriculum": (),
    "synthesis": ("curriculum",),
    "rollout": ("synthesis",),
    "train": ("synthesis",),
    "evaluate": ("rollout", "train"),
}
# Between the first stage and the rounds, one after another.
SETUP_STAGES: dict[Goal, tuple[str, ...]] = {
    "train": ("prepare", "warm-start", "probe"),
    "evaluate": ("prepare",),
    "synthesize": ("prepare", "probe"),
}
ROUNDS: dict[Goal, tuple[str, ...]] = {
    "train": tuple(ROUND_STAGES),
    "evaluate": (),
    "synthesize": ("curriculum", "synthesis"),
}
FINAL_STAGES: dict[Goal, tuple[str, ...]] = {
    "train": ("judge", LAST_STAGE),
    "evaluate": (LAST_STAGE,),
    "synthesize": (LAST_STAGE,),
}
STAGES = (FIRST_STAGE, *SETUP_STAGES["train"], *ROUND_STAGES, *FINAL_STAGES["train"])
