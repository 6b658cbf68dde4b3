"""Stands in for `vllm serve`, with the routes of its 0.32 source. It logs each call to the file $CALLS.

A reply is token 5 again and again. One of exactly 6 tokens stops after two until it is aborted.
"""

import asyncio
import json
import os
import sys

from aiohttp import web

ROUTES = """abort_requests pause resume collective_rpc v1/load_lora_adapter v1/unload_lora_adapter
init_weight_transfer_engine shutdown_weight_transfer_engine start_weight_update update_weights
finish_weight_update v1/completions""".split()  # noqa: SIM905
aborts = []


def log(*words):
    with open(os.environ["CALLS"], "a") as file:  # noqa: PTH123
        print(json.dumps(words), file=file)


async def post(request):
    log(request.path_qs, body := await request.json())
    if request.path == "/abort_requests":
        aborts.append(True)
    if request.path != "/v1/completions":
        return web.json_response({})
    if body["seed"] == 13:
        os._exit(9)
    length, reason, seen = body["max_tokens"], "length", len(aborts)
    while length == 6 and len(aborts) == seen:
        await asyncio.sleep(0.01)
    length, reason = (2, "abort") if length == 6 else (length, reason)
    choice = {
        "token_ids": [5] * length,
        "logprobs": {"token_logprobs": [-1.0] * length},
        "finish_reason": reason,
    }
    return web.json_response({"choices": [choice]})


async def get(request):
    return web.json_response({"world_size": 2})


if __name__ == "__main__":
    log(sys.argv[1:], {name: value for name, value in os.environ.items() if name.startswith("VLLM_")})
    application = web.Application()
    application.add_routes([web.get("/health", get), web.get("/get_world_size", get)])
    application.add_routes(web.post(f"/{route}", post) for route in ROUTES)
    web.run_app(application, host="127.0.0.1", port=int(sys.argv[sys.argv.index("--port") + 1]), print=None)
