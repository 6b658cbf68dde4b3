"""Reasoning that is not closed as it should be, and templates whose replies cannot be read."""

import asyncio

import pytest

from lorimer.core.errors import InputError
from lorimer.gateway.conversation import Message, Request, Tool, ToolCall, make_text_schema
from lorimer.gateway.formats.fenced import Fenced
from lorimer.gateway.formats.native import QwenXml
from lorimer.gateway.gateway import Gateway
from lorimer.gateway.settings import EpisodeConfig
from lorimer.gateway.template import ChatTemplate
from support.models import chat_template_of, scripted_gateway, tiny_tokenizer

TOOLS = (Tool("bash", "run it", make_text_schema("command")),)


def call(command):
    return QwenXml().write(ToolCall("bash", {"command": command}), TOOLS)


def reply_to(text, family="qwen3_5_think", max_tokens=None):
    gateway = scripted_gateway([text], chat_template_of(family), reply_tokens=900)
    return asyncio.run(gateway.open_episode(0).complete(Request([Message("user", "Go.")], TOOLS, max_tokens)))


def parts(reply):
    message = reply.message
    return message.reasoning, message.content, [made.arguments["command"] for made in message.calls]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Look.\n{call('ls')}", ("Look.", "", ["ls"])),
        (f"Look.\n{call('ls')}\n{call('pwd')}", ("Look.", "", ["ls", "pwd"])),
        (f"Look.\n{call('ls')}\n</think>\n", ("Look.", "", ["ls"])),
        (f"Look.\n{call('grep </think> a')}", ("Look.", "", ["grep </think> a"])),
        (f"{call('rm a')} No.\n{call('ls')}", (f"{call('rm a')} No.", "", ["ls"])),
        (f"{call('rm a')}\n</think>\n{call('ls')}", (call("rm a"), "", ["ls"])),
        (f"{call('rm a')}\n</think>\nNo.", (call("rm a"), "No.", [])),
        (f"{call('rm a')} No.</think>", (f"{call('rm a')} No.", "", [])),
        ("Only a thought.", ("Only a thought.", "", [])),
    ],
)
def test_a_call_that_ends_a_thought_is_made_and_a_draft_is_not(text, expected):
    assert parts(reply_to(text)) == expected


def test_a_thought_that_is_cut_after_a_draft_makes_no_call():
    kept = f"{call('rm a')} But"
    reply = reply_to(f"{kept} that is wrong.", max_tokens=len(kept))
    assert (parts(reply), reply.finish) == ((kept, "", []), "length")


def test_the_tokens_of_a_call_are_not_counted_as_reasoning():
    assert reply_to(f"Look.{call('ls')}").reasoning_tokens == len("Look.")


def test_a_code_sample_in_a_thought_is_no_fenced_call():
    sample = "```python\npass\n```"
    assert parts(reply_to(sample, "deepseek_r1_distill")) == (sample, "", [])
    assert parts(reply_to(f"{sample}\n```bash\nls\n```", "deepseek_r1_distill")) == (sample, "", ["ls"])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("mistral_large_4", "[THINK]Why.[/THINK]Yes"),
        ("diffusion_gemma", "<|channel>thought\nWhy.\n<channel|>Yes"),
    ],
)
def test_the_tags_around_reasoning_are_the_templates_own(family, text):
    assert parts(reply_to(text, family)) == ("Why.", "Yes", [])


def template_of(family, stop="<|im_end|>"):
    tokenizer = tiny_tokenizer(chat_template_of(family))
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.add_tokens([stop], special_tokens=True)
    return ChatTemplate(tokenizer, frozenset([tokenizer.convert_tokens_to_ids(stop)]))


@pytest.mark.parametrize(
    ("family", "stop", "cause"),
    [
        ("cohere2", "<|END_OF_TURN_TOKEN|>", "END_RESPONSE"),
        ("muse_glimmer", "<|eot|>", "to=user"),
        ("idefics3", "<end_of_utterance>", "leaves out the text"),
        ("llava_next", "<|im_end|>", "rejects this conversation"),
    ],
)
def test_a_template_whose_answers_cannot_be_read_is_refused(family, stop, cause):
    with pytest.raises(InputError, match=cause):
        template_of(family, stop)


@pytest.mark.parametrize("family", ["mistral_large_4", "gemma4", "lfm2_2_5", "olmo3_instruct"])
def test_a_tool_format_that_cannot_be_read_is_refused_unless_fenced_blocks_are_accepted(family):
    template = template_of(family)
    with pytest.raises(InputError, match=r"cannot read the tool calls.*look.*episode\.fenced_fallback"):
        Gateway.from_config(EpisodeConfig(), None, template, None)
    gateway = Gateway.from_config(EpisodeConfig(fenced_fallback=True), None, template, None)
    assert isinstance(gateway.template.replies.tool_format, Fenced)


@pytest.mark.parametrize("family", ["smollm2", "gemma3", "phi4_mini", "qwen3_6", "glm5_3", "gptoss"])
def test_a_template_with_a_known_tool_format_or_with_none_is_accepted(family):
    template = template_of(family)
    assert Gateway.from_config(EpisodeConfig(), None, template, None).template is template
