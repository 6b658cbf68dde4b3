"""The teacher is another gateway, whose model writes its calls in another format than the policy's."""

import socket

import pytest

from lorimer.core.errors import InputError
from lorimer.gateway.settings import EndpointConfig
from lorimer.rollout.demonstrations import Teacher
from support.gateway import episode_of
from support.harnesses import LOOP_RECIPE, fenced, parents, run_episode
from support.models import chat_template_of, scripted_gateway


def qwen_call(tool, parameter, command):
    return f'<tool_call>\n{{"name": "{tool}", "arguments": {{"{parameter}": "{command}"}}}}\n</tool_call>'


def teacher_at(episode, api, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", episode.api_key)
    url = str(episode.http.base_url.join("/v1"))
    return Teacher(EndpointConfig(url=url, model="big", api=api, api_key_env="TEACHER_KEY"))


@pytest.mark.parametrize("api", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("harness", "tool"), [("S0T0O0C0W0", ("bash", "command")), ("mine.toml", ("sh", "line"))]
)
def test_a_teachers_episode_is_recorded_in_the_policys_own_format(tmp_path, monkeypatch, api, harness, tool):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(LOOP_RECIPE)
    commands = ["cat note.txt", "echo plum > out.txt"]
    big = scripted_gateway(
        [*(qwen_call(*tool, one) for one in commands), "Done"], chat_template_of("qwen2_5")
    )
    student = scripted_gateway([])
    with episode_of(big) as served:
        episode = run_episode(tmp_path, harness, student, demonstrator=teacher_at(served, api, monkeypatch))
    assert (episode.reward, parents(episode)) == (1, [None, 0, 1])
    assert "<tool_response>\nWrite plum to out.txt" in big.engine.text(1)
    learnt = [student.template.decode_reply(call.completion_token_ids) for call in episode.calls]
    assert learnt == [*(fenced(tool[0], one) for one in commands), "Done"]
    assert not student.engine.prompts and not any(call.logprobs for call in episode.calls)


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_teacher_that_cannot_be_used_is_refused_with_the_cause(monkeypatch, api):
    with episode_of(scripted_gateway(["OK"])) as served:
        teacher = teacher_at(served, api, monkeypatch)
        teacher.check()
        monkeypatch.setenv("TEACHER_KEY", "wrong")
        with pytest.raises(InputError, match="401"):
            teacher.check()
        monkeypatch.delenv("TEACHER_KEY")
        with pytest.raises(InputError, match="TEACHER_KEY is not set"):
            teacher.check()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(InputError, match="failed: Connection"):
            Teacher(EndpointConfig(url=url, model="big", api=api)).check()


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_a_users_key_for_another_service_is_never_sent_to_the_teacher(monkeypatch, api):
    with episode_of(scripted_gateway(["OK"])) as served:
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
            monkeypatch.setenv(name, served.api_key)
        with pytest.raises(InputError, match="401"):
            Teacher(EndpointConfig(url=str(served.http.base_url.join("/v1")), model="big", api=api)).check()
