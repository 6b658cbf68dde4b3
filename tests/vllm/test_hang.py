"""A real vLLM whose engine is frozen, while its HTTP server goes on answering."""

import asyncio
import os

import orjson
import psutil
import pytest

from lorimer.core.errors import InfrastructureError
from lorimer.inference.server import vllm_hangs
from lorimer.inference.server.vllm_backend import run_vllm_backend
from lorimer.inference.settings import BackendOptions, EngineConfig
from support.models import tiny_tokenizer
from support.training import save_model

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif("LORIMER_TESTS_OFFLINE" not in os.environ, reason="it needs tests/vllm/offline.sh"),
]

LIMIT_SECONDS = 20


def test_it_is_left_alone_while_it_samples_and_stopped_once_it_is_frozen(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_hangs, "MAX_STEP_SECONDS", LIMIT_SECONDS)
    save_model(tmp_path, "qwen3", head_dim=32, hidden_size=64, intermediate_size=128)
    tiny_tokenizer().save_pretrained(tmp_path)
    options = BackendOptions(1024, cache_tokens=4096, temperature=1.0, precision="bfloat16", lora_rank=None)
    request = orjson.dumps({"prompt": [2, 3, 4], "max_tokens": 200, "ignore_eos": True})
    frozen = []

    async def run():
        async with run_vllm_backend(tmp_path, EngineConfig(kind="vllm"), options) as backend:
            clock = asyncio.get_running_loop().time
            busy_until = clock() + 1.5 * LIMIT_SECONDS
            while clock() < busy_until:
                assert (await backend.complete(request)).status == 200

            children = psutil.Process().children(recursive=True)
            frozen.extend(child for child in children if "EngineCore" in " ".join(child.cmdline()))
            for engine in frozen:
                engine.suspend()
            await asyncio.wait_for(backend.complete(request), 3 * LIMIT_SECONDS)

    with pytest.raises(InfrastructureError, match="vLLM has hung"):
        asyncio.run(run())
    assert len(frozen) == 1
    assert not frozen[0].is_running() or frozen[0].status() == psutil.STATUS_ZOMBIE
