"""Our engine, where veRL expects vLLM."""

from pathlib import Path

import ray
from verl.workers.rollout.replica import TokenOutput

from lorimer.inference.embedded.engine import EmbeddedEngine
from lorimer.inference.engine import Sampling
from lorimer.model.policy import Policy
from lorimer.model.thread import run_beside_model
from support.models import ScriptedEngine

WEIGHTS_STEP = 7


class Server:
    def __init__(self, model):
        self._policy = Policy(Path(model))

    def prepare(self, replies, faults):
        """Without replies, the model speaks. The first requests meet the faults."""
        policy = self._policy
        embedded = EmbeddedEngine(policy, 16384)
        self._engine = ScriptedEngine(policy.tokenizer, replies) if replies else embedded
        self._faults = list(faults)
        self._served = []

    def served(self):
        return self._served

    def generate(self, prompt_ids, sampling_params, request_id, image_data=None, video_data=None):
        if self._faults:
            if self._faults.pop(0) == "crash":
                raise RuntimeError("out of memory")
            return TokenOutput(token_ids=[5], log_probs=[-1.0], stop_reason="aborted")
        sampling = Sampling(sampling_params["max_tokens"], sampling_params["temperature"], len(self._served))
        generation = run_beside_model(self._engine.generate(prompt_ids, sampling))
        self._served.append((request_id, prompt_ids, generation.tokens))
        return TokenOutput(
            token_ids=generation.tokens,
            log_probs=generation.logprobs if sampling_params["logprobs"] else None,
            stop_reason="completed",
            extra_fields={"global_steps": WEIGHTS_STEP},
        )


class Replica:
    """What veRL's server manager asks of a replica."""

    def __init__(self, replica_rank, config, model_config, gpus_per_node):
        self._server_handle = ray.remote(num_cpus=0)(Server).remote(model_config.path)
        self._server_address = f"replica-{replica_rank}"

    async def init_standalone(self):
        await self._server_handle.prepare.remote(None, ())
