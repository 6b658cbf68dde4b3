"""This benchmark times one whole GRPO step, with its sampling, against TRL."""
