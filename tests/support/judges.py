"""What a scripted judge behind `support.writers.endpoint` needs to read a request and to answer it."""

import json
import re

from lorimer.reward.judge.settings import JudgeConfig


def judge_config(server, **settings):
    return JudgeConfig(
        **{"url": server.url, "model": "big", "rubric": "The answer must be {{answer}}."} | settings
    )


def judge_settings(server, rubric="Be brief."):
    return [f"reward.judge.url={server.url}", "reward.judge.model=big", f"reward.judge.rubric={rubric}"]


def _read_request(request):
    content = next(message["content"] for message in request["messages"] if message["role"] == "user")
    return content if isinstance(content, str) else content[0]["text"]


def read_mark(request):
    return re.match(r"BEGIN TRANSCRIPT (\w+)", _read_request(request))[1]


def read_transcript(request):
    lines = _read_request(request).splitlines()
    return [json.loads(line) for line in lines[1 : lines.index(f"END TRANSCRIPT {read_mark(request)}")]]


def verdict(request, score, reasons="Because."):
    return f"{reasons}\nSCORE-{read_mark(request)}: {score}"
