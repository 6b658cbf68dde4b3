"""Tiny random models of several architectures, batches for them, and a textbook's gradient."""

import random
import statistics

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Batch, Episode
from lorimer.inference.weight_sync import WeightsRef
from lorimer.model.loading.source import locate_model
from lorimer.store.folder import FolderStore
from lorimer.training.distributed.ranks import Ranks
from lorimer.training.settings import TrainConfig
from support.models import plain_logprobs, tiny_tokenizer

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_OWN_SIZES = {
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": {"head_dim": 16, **_EXPERTS},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "shared_expert_intermediate_size": 16,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        **_EXPERTS,
    },
    "mistral": {"sliding_window": 16},
    "starcoder2": {"sliding_window": 16},
    "gpt_oss": {
        "head_dim": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "sliding_window": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.5},
}
REWARDS = ([1, 0, 0, 1], [1, 1, 1], [0, 0.5, 0, 0])


def save_model(folder, kind, **more):
    """A base model: it has no chat template."""
    tokenizer = tiny_tokenizer(template=None)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1 if kind in _OWN_SIZES else 2}
    sizes |= {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **sizes | _OWN_SIZES.get(kind, {}) | more)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load_trainer(folder, ranks=None, **settings):
    """Load a trainer as a rank does. A KL term's reference is the same model."""
    from lorimer.training.trainer import Trainer, load_trainable_policy

    config = TrainConfig(**settings)
    ranks = ranks or Ranks()
    policy = load_trainable_policy(folder, config, context_tokens=999)
    reference = load_trainable_policy(folder, config, 999) if config.needs_reference_model else None
    return Trainer(policy, config, ranks, reference)


def save_outputs(trainer, folder):
    """Save the trainer's `model` in a folder, and its `adapter` if it has one."""
    from lorimer.training.checkpoints import model_files

    store = FolderStore(str(folder))
    model_files.save_model(trainer, store, "model")
    if trainer.settings.lora_rank:
        base = WeightsRef(model=str(trainer.policy.layout.folder))
        model_files.save_lora_adapter(trainer, store, "adapter", base)


def retrain(run, model):
    """Train one rank on all of a run's batches without a break. Return its model and each step's metrics."""
    from lorimer.training.trainer import Trainer, load_trainable_policy

    settings = run.config.train.model_copy(update={"pods": 1, "cpu_ranks": 1, "sequence_parallel": 1})
    episode = run.config.episode
    trainer = Trainer(load_trainable_policy(locate_model(model), settings, episode.context_tokens), settings)
    metrics = []
    for number in range(1, run.graph.rounds + 1):
        for step in range(1, run.batch_count(number) + 1):
            batch = run.load_batch(run.batch_key(number, step))
            metrics.append(trainer.train_on_batch(batch, episode.temperature, weight_version=len(metrics)))
    return trainer.policy.model, metrics


def made_up_batch(folder=None, rewards=REWARDS, seed=0, temperature=1.0):
    """Episodes of several calls, some of which branch, with the logprobs that the untouched model gives."""
    rng = random.Random(seed)
    model = folder and AutoModelForCausalLM.from_pretrained(folder)

    def tokens(most):
        return rng.choices(range(2, 6), k=rng.randint(1, most))  # so few that episodes often start alike

    def episode(prompt, reward):
        calls = []
        ends = []
        for at in range(rng.randint(1, 4)):
            parent = rng.choice([at - 1, at - 1, 0, None]) if at else None
            added = prompt + tokens(2) if parent is None else tokens(8)
            said = tokens(5)
            ends.append(([] if parent is None else ends[parent]) + added + said)
            logprobs = (
                plain_logprobs(model, ends[-1][: -len(said)], said, temperature).tolist() if model else []
            )
            calls.append(
                ModelCall(parent=parent, added_token_ids=added, completion_token_ids=said, logprobs=logprobs)
            )
        return Episode(task="t", harness="h", reward=reward, ending="", calls=calls, transcript=[])

    system = rng.choices(range(2, 300), k=20)
    prompts = [system + rng.choices(range(2, 300), k=10) for _ in rewards]
    return Batch(
        groups=[[episode(one, reward) for reward in own] for one, own in zip(prompts, rewards, strict=True)]
    )


def changed(batch, change):
    """With `change(call)` giving each call's new fields."""

    def anew(episode):
        return episode.model_copy(
            update={"calls": [one.model_copy(update=change(one)) for one in episode.calls]}
        )

    return Batch(groups=[list(map(anew, group)) for group in batch.groups])


def replies(model, episode):
    """The logprobs of each call's reply, as a sequence of its own."""
    pairs = zip(episode.prompts(), episode.calls, strict=True)
    return [plain_logprobs.__wrapped__(model, prompt, call.completion_token_ids) for prompt, call in pairs]


def scored(batch):
    for group in batch.groups:
        rewards = [episode.reward for episode in group]
        for episode in group:
            yield episode, (episode.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6)


def sampled_tokens(batch):
    return sum(len(call.completion_token_ids) for episode in batch.episodes for call in episode.calls)


def gradient_of(model, loss):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    return [parameter.grad for parameter in model.parameters()]


def textbook_gradient(folder, batch):
    """Of GRPO on an untouched model."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    loss = sum(-advantage * torch.cat(replies(model, one)).sum() for one, advantage in scored(batch))
    return gradient_of(model, loss / sampled_tokens(batch))


def gradients_seen(trainer):
    """A list that gets what the optimizer is handed at each step."""
    seen = []
    model = trainer.policy.model
    trainer.optimizer.register_step_pre_hook(
        lambda *_: seen.append([one.grad.clone() for one in model.parameters() if one.grad is not None])
    )
    return seen


def tensors_in(folder):
    return {name: one for file in folder.rglob("*.safetensors") for name, one in load_file(file).items()}
