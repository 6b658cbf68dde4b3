"""The embedded engine records its experts, and the trainer replays them as it runs on a GPU."""

import asyncio

from lorimer.core.records.calls import ModelCall
from lorimer.core.records.episodes import Batch, Episode
from lorimer.core.routing import encode_routing
from lorimer.inference.embedded.engine import EmbeddedEngine
from lorimer.inference.engine import Sampling
from lorimer.model.policy import Policy
from lorimer.model.thread import run_beside_model
from support.training import load_trainer, save_model

SIZES = {"hidden_size": 64, "head_dim": 64, "moe_intermediate_size": 32, "num_hidden_layers": 4}
SIZES |= {"num_experts": 32, "num_experts_per_tok": 4, "norm_topk_prob": True}
# The group makes one pass, which is long enough to be compiled.
SETTINGS = {"precision": "bfloat16", "activation_checkpointing": True, "micro_batch_tokens": 2000}


def test_replaying_the_routing_lowers_the_mismatch_in_bfloat16(tmp_path):
    save_model(tmp_path, "qwen3_moe", **SIZES)
    engine = EmbeddedEngine(Policy(tmp_path, 200, "bfloat16"), 2000, stop_tokens=frozenset())
    prompt = list(range(2, 50))

    async def run_episode(seed):
        reply = await engine.generate(prompt, Sampling(80, 1.0, seed, routing_start=0))
        call = ModelCall(
            parent=None,
            added_token_ids=prompt,
            completion_token_ids=reply.tokens,
            logprobs=reply.logprobs,
            routing=encode_routing(reply.routing),
        )
        return Episode(task="t", harness="h", reward=seed % 2, ending="", calls=[call], transcript=[])

    async def run_group():
        return await asyncio.gather(*map(run_episode, range(16)))

    batch = Batch(groups=[run_beside_model(run_group())])
    without = load_trainer(tmp_path, replay_routing=False, **SETTINGS).train_on_batch(batch, 1.0)
    replayed = load_trainer(tmp_path, **SETTINGS).train_on_batch(batch, 1.0)
    assert replayed.replayed_rate == 1
    assert replayed.mismatch < without.mismatch
    assert replayed.logprob_gap < without.logprob_gap
