"""The stages and their edges, for every runner."""

FIRST_STAGE = "prepare"
LAST_STAGE = "publish"
# Each stage of a round, with those it waits for. Rollout and train run side by side.
ROUND_STAGES: dict[str, tuple[str, ...]] = {
    "curriculum": (),
    "synthesis": ("curriculum",),
    "rollout": ("synthesis",),
    "train": ("synthesis",),
    "evaluate": ("rollout", "train"),
}
STAGES = (FIRST_STAGE, *ROUND_STAGES, LAST_STAGE)
