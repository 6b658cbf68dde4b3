# GRPO on Lorimer's episodes, as changes to veRL's defaults. docs/reference/verl.md has the commands.
# The sizes are a starting point: this file has been checked by veRL, but has not trained on a GPU.
hydra:
  searchpath:
    - pkg://verl.trainer.config

defaults:
  - ppo_trainer
  - _self_

data:
  train_files: runs/verl/train.parquet
  val_files: runs/verl/held-out.parquet
  train_batch_size: 16
  # Their sum is an episode's context.
  max_prompt_length: 4096
  max_response_length: 12288
  # The harness writes the real prompt, so the column's length says nothing.
  filter_overlong_prompts: false

algorithm:
  # The only estimator under which an episode of several sequences counts once in its group.
  adv_estimator: grpo

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-4B-Instruct-2507
  actor:
    ppo_mini_batch_size: 16
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 16384
    # A mean over sequences would give more weight to an episode that branches.
    loss_agg_mode: token-mean
    clip_ratio_high: 0.28
    optim:
      lr: 1.0e-6
  rollout:
    name: vllm
    n: 8
    tensor_model_parallel_size: 1
    max_model_len: 16385
    agent:
      agent_loop_config_path: examples/verl/agent_loop.yaml
      # A worker shares out its machine's cores and memory as if it were alone there.
      num_workers: ${trainer.nnodes}

trainer:
  project_name: lorimer
  experiment_name: grpo
  logger: [console]
  default_local_dir: runs/verl/checkpoints
  total_epochs: 1
  save_freq: 20
  test_freq: 20
