"""The rollout half of a veRL step, made of veRL's own classes."""

import subprocess
import sys
import time
import uuid
from dataclasses import dataclass

import numpy as np
import ray
import transfer_queue as tq
from omegaconf import OmegaConf
from transformers import AutoTokenizer
from verl import DataProto
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.llm_server import LLMServerManager
from verl_loop.example import example_config
from verl_loop.server import Replica

TEMPERATURE = 0.7
PROMPT_LENGTH = 64
_FIELDS = ["uid", "prompts", "responses", "response_mask", "rollout_log_probs", "rm_scores", "extra_fields"]
_PATIENCE_SECONDS = 600


@dataclass
class Sequence:
    """As veRL's trainer would receive it."""

    episode: str
    tag: dict
    prompt: list
    response: list
    mask: list
    logprobs: list
    reward: float
    advantages: list
    facts: dict

    @property
    def trained(self):
        """Each trained token, after its context."""
        return [(*self.prompt, *self.response[: at + 1]) for at, on in enumerate(self.mask) if on]


class _Servers(LLMServerManager):
    rollout_replica_class = Replica


class Cluster:
    def __init__(self, model):
        self._config = config = example_config(
            f"actor_rollout_ref.model.path={model}",
            f"actor_rollout_ref.rollout.temperature={TEMPERATURE}",
            "actor_rollout_ref.rollout.calculate_log_probs=false",
            "actor_rollout_ref.rollout.nnodes=1",
            "actor_rollout_ref.rollout.full_determinism=true",  # shows the server our request ids
            f"data.max_prompt_length={PROMPT_LENGTH}",
            "trainer.n_gpus_per_node=1",
            "transfer_queue.enable=true",
            "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
        )
        OmegaConf.resolve(config)
        tq.init(config.transfer_queue)
        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._servers = _Servers.create(config)
        (self._server,) = self._servers.server_handles
        self._loops = AgentLoopManagerTQ.create(config=config, llm_client=self._servers.get_client())

    @property
    def served(self):
        """The request id, prompt and reply of each call in the last step."""
        return ray.get(self._server.served.remote())

    def step(self, tasks, harness, group_size=1, replies=None, faults=()):
        """One group, from the dataset command to advantages."""
        ray.get(self._server.prepare.remote(replies, faults))
        row = self._row(tasks, harness) | {"__rollout_n__": group_size}
        uid = str(uuid.uuid4())
        batch = tensordict_utils.get_tensordict(collate_fn([row]) | {"uid": np.array([uid], dtype=object)})
        tensordict_utils.assign_non_tensor_data(batch, "global_steps", 1)
        tag = {"is_prompt": True, "status": "pending", "global_steps": 1}
        tq.kv_batch_put(keys=[uid], partition_id="train", tags=[tag])
        self._loops.generate_sequences(batch)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while tq.kv_list()["train"][uid]["status"] in ("pending", "running"):
            assert time.monotonic() < deadline, "the group never ended"
            time.sleep(0.2)
        sampled, _ = ReplayBuffer("sync", {}, None, "drop", {}).sample(
            global_steps=1, partition_id="train", batch_size=1
        )
        return self._sequences(sampled)

    def _row(self, tasks, harness):
        file = tasks.parent / f"{uuid.uuid4().hex}.parquet"
        command = [sys.executable, "-m", "lorimer.verl.dataset", tasks, "--harness", harness, "--out", file]
        subprocess.run(command, check=True)
        return RLHFDataset(str(file), self._tokenizer, self._config.data)[0]

    def _sequences(self, sampled):
        data = tq.kv_batch_get(keys=sampled.keys, partition_id="train", select_fields=_FIELDS)
        scored = DataProto(batch=data.select("response_mask", "rm_scores").to_padded_tensor())
        scored.batch["token_level_rewards"] = scored.batch["rm_scores"]
        scored.non_tensor_batch["uid"] = np.array(list(data["uid"]), dtype=object)
        algorithm = self._config.algorithm
        advantages = compute_advantage_for_multi_trajectories(
            scored, sampled.keys, algorithm.adv_estimator, config=algorithm
        ).batch["advantages"]
        return [
            Sequence(
                episode=key.rpartition("_")[0],
                tag=sampled.tags[at],
                prompt=data["prompts"][at].tolist(),
                response=data["responses"][at].tolist(),
                mask=data["response_mask"][at].tolist(),
                logprobs=data["rollout_log_probs"][at].tolist(),
                reward=data["rm_scores"][at].sum().item(),
                advantages=advantages[at][scored.batch["response_mask"][at].bool()].tolist(),
                facts=list(data["extra_fields"])[at]["reward_extra_info"],
            )
            for at, key in enumerate(sampled.keys)
        ]
