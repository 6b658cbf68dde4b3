"""A real vLLM, started on a folder that has MLflow's files too, and its metrics as Lorimer passes them on."""

import asyncio
import os

import orjson
import pytest
from prometheus_client import generate_latest

from lorimer.gateway.settings import EpisodeConfig
from lorimer.inference.server.vllm_backend import run_vllm_backend
from lorimer.inference.settings import BackendOptions, EngineConfig
from lorimer.metrics.registry import REGISTRY
from lorimer.runs.tracking.model_format import build_mlmodel, build_support_files
from lorimer.store.folder import FolderStore
from support.models import tiny_tokenizer
from support.prometheus import read_samples
from support.training import save_model

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif("LORIMER_TESTS_OFFLINE" not in os.environ, reason="it needs tests/vllm/offline.sh"),
]


def test_its_counts_are_passed_on_without_the_models_path(tmp_path):
    save_model(tmp_path, "qwen3", head_dim=32, hidden_size=64, intermediate_size=128)
    tiny_tokenizer().save_pretrained(tmp_path)
    files = build_support_files(tmp_path) | {"MLmodel": build_mlmodel(tmp_path, EpisodeConfig())}
    for name, data in files.items():
        FolderStore(str(tmp_path)).write(name, data)
    options = BackendOptions(1024, cache_tokens=4096, temperature=1.0, precision="bfloat16", lora_rank=None)
    request = orjson.dumps({"prompt": [2, 3, 4], "max_tokens": 9, "ignore_eos": True})

    async def sample_and_scrape():
        async with run_vllm_backend(tmp_path, EngineConfig(kind="vllm"), options) as backend:
            assert (await backend.complete(request)).status == 200
            return (await asyncio.to_thread(generate_latest, REGISTRY)).decode()

    text = asyncio.run(sample_and_scrape())
    samples = {name.split()[0]: value for name, value in read_samples(text).items()}
    assert samples["vllm:generation_tokens_total"] == 9 and samples["vllm:num_requests_waiting"] == 0
    assert str(tmp_path) not in text
