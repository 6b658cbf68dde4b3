"""One whole GRPO step, sampling included, against TRL."""
