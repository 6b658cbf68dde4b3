"""This stand-in for vLLM answers at once. It parses nothing, and every reply is made beforehand."""

import sys

import orjson
from aiohttp import web

from benchmarks.gateway import work
from benchmarks.gateway.work import Json, Turn


def _body(kind: str, turn: Turn, choice: Json, **rest: object) -> bytes:
    prompt = len(turn.prompt_ids)
    reply = len(turn.reply_ids)
    return orjson.dumps(
        {
            "id": f"cmpl-{prompt}",
            "object": kind,
            "created": 0,
            "model": work.MODEL,
            "choices": [{"index": 0, "stop_reason": None, "token_ids": turn.reply_ids, **choice}],
            "usage": {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply},
            **rest,
        }
    )


def _pieces(turn: Turn) -> list[str]:
    return [work.tokenizer().decode([token], skip_special_tokens=False) for token in turn.reply_ids]


def _chat_completion(turn: Turn) -> bytes:
    function = {"name": "bash", "arguments": orjson.dumps({"command": turn.command}).decode()}
    call = {"id": f"call-{len(turn.prompt_ids)}", "type": "function", "function": function}
    logprobs = [
        {"token": piece, "logprob": logprob, "bytes": list(piece.encode()), "top_logprobs": []}
        for piece, logprob in zip(_pieces(turn), turn.logprobs, strict=True)
    ]
    choice = {
        "message": {"role": "assistant", "content": turn.thought, "tool_calls": [call]},
        "logprobs": {"content": logprobs},
        "finish_reason": "tool_calls",
    }
    return _body("chat.completion", turn, choice, prompt_token_ids=turn.prompt_ids)


def _completion(turn: Turn) -> bytes:
    pieces = _pieces(turn)
    logprobs = {
        "tokens": pieces,
        "token_logprobs": turn.logprobs,
        "text_offset": [sum(map(len, pieces[:index])) for index in range(len(pieces))],
        "top_logprobs": [{piece: logprob} for piece, logprob in zip(pieces, turn.logprobs, strict=True)],
    }
    # With `return_token_ids`, vLLM sends the prompt's ids back even to a caller that gave them.
    choice = {
        "text": "".join(pieces[:-1]),
        "logprobs": logprobs,
        "finish_reason": "stop",
        "prompt_token_ids": turn.prompt_ids,
    }
    return _body("text_completion", turn, choice)


def _application() -> web.Application:
    chats = [_chat_completion(turn) for turn in work.script()]
    completions = [_completion(turn) for turn in work.script()]
    header = orjson.dumps(work.encode(work.REPLY_HEADER))[1:-1]

    async def chat(request: web.Request) -> web.Response:
        turn = (await request.read()).count(b'"tool_call_id"')
        return web.Response(body=chats[turn], content_type="application/json")

    async def complete(request: web.Request) -> web.Response:
        turn = (await request.read()).count(header) - 1
        return web.Response(body=completions[turn], content_type="application/json")

    async def models(_: web.Request) -> web.Response:
        model = {"id": work.MODEL, "object": "model", "max_model_len": work.CONTEXT_TOKENS}
        return web.json_response({"object": "list", "data": [model]})

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    application = web.Application()
    application.router.add_post("/v1/chat/completions", chat)
    application.router.add_post("/v1/completions", complete)
    application.router.add_get("/v1/models", models)
    application.router.add_get("/health", health)
    return application


if __name__ == "__main__":
    web.run_app(_application(), host="127.0.0.1", port=int(sys.argv[1]), backlog=2048, access_log=None)
