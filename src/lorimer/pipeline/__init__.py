"""The pipeline: its stages, the rollout-and-train loop, and what starts and recovers a run."""
