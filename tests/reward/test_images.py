"""What a reward function and a judge get of an episode's images, in a run and when it is regraded."""

import asyncio
import json
import re

import pytest

from lorimer.api.evaluation.reward_inputs import TaskFacts
from lorimer.api.regrade import stored
from lorimer.reward.scoring import open_scoring
from lorimer.reward.settings import RewardConfig
from support.screenshots import LARGE, make_gui_episode, make_screenshot
from support.watching import ScriptedRun
from support.writers import endpoint

TASK = TaskFacts(metadata={}, instruction="Click.", has_tests=False)
FUNCTION = """
import base64

def score(episode):
    task, _, result, answer = episode.messages
    assert [part["type"] for part in task["content"]] == ["text", "image_url", "text"]
    assert answer["content"] == "Done"
    url = result["content"][1]["image_url"]["url"]
    return len(base64.b64decode(url.removeprefix("data:image/png;base64,")))
"""


def score(config, episode):
    async def work():
        async with open_scoring(config) as scoring:
            return await scoring.score(TASK, episode, episode.texts)

    return asyncio.run(work())


def give_verdict(request):
    mark = re.search(r"BEGIN TRANSCRIPT (\w+)", str(request))[1]
    return f"Fine.\nSCORE-{mark}: 1"


def judge(server, episode, **settings):
    config = RewardConfig(judge={"url": server.url, "model": "m", "rubric": "Be right."} | settings)
    return score(config, episode).scores["judge"].explanation


def test_a_function_gets_the_same_images_in_a_run_and_in_regrading(lorimer, tmp_path, monkeypatch):
    (tmp_path / "reward.py").write_text(FUNCTION)
    function = f"{tmp_path}/reward.py:score"
    kept, lost = make_screenshot(2), make_screenshot(3)
    episode = make_gui_episode(make_screenshot(1), kept)
    reward = score(RewardConfig(function=function), episode)
    assert reward.value == len(kept.data)

    run = ScriptedRun(tmp_path / "run").start_training()
    run.take_step([reward.apply_to(episode)], [make_gui_episode(kept, lost)])
    run.store.remove(f"images/{lost.name}")
    monkeypatch.setattr(stored._Run, "find_task", lambda *_: TASK)  # A scripted run stores no tasks.
    result = lorimer(
        "regrade", tmp_path / "run", "--kind=training", f"--set=reward.function={function}", "--json"
    )
    found = json.loads(result.out)
    assert (found["regraded"], found["changed_episodes"], found["failed"]) == (1, [], [])
    assert f"{lost.name} is damaged: it is missing" in found["unreadable"][0]["reason"]


def test_the_judge_sees_the_first_and_the_last_images_as_data():
    images = [make_screenshot(seed) for seed in range(5)]
    episode = make_gui_episode(*images, remark=images[-1].reference * 3)
    with endpoint(give_verdict) as server:
        explanation = judge(server, episode, max_images=3)
    assert explanation.startswith("Fine.\n\nThe judge saw 3 of this episode's 5 images")

    parts = server.requests[0]["messages"][1]["content"]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    assert urls == [images[index].encode_data_url() for index in (0, 3, 4)]
    _, *lines, label = parts[0]["text"].splitlines()
    listed = [line["images"] for line in map(json.loads, lines) if "images" in line]
    assert listed == [[1], ["not shown"], ["not shown"], [2], [3]]
    assert label.startswith("IMAGE 1 ") and parts[-1]["text"].startswith("\nEND TRANSCRIPT")


def test_images_take_at_most_half_of_the_judges_room():
    episode = make_gui_episode(*(make_screenshot(seed, LARGE) for seed in range(2)))
    with endpoint(give_verdict) as server:
        assert "saw 1 of this episode's 2 images" in judge(
            server, episode, context_tokens=4500, max_tokens=100
        )


@pytest.mark.parametrize("settings", [{}, {"images": False}])
def test_a_judge_that_reads_text_only_still_judges_and_says_so(settings):
    with endpoint(lambda request: 400 if "base64" in str(request) else give_verdict(request)) as server:
        explanation = judge(server, make_gui_episode(make_screenshot(1)), **settings)
    assert "The judge reads text only, so it did not see this episode's 1 image" in explanation
    assert len(server.requests) == (1 if settings else 2)


def test_an_image_that_the_judge_refuses_does_not_spare_an_episode_its_score():
    with endpoint(lambda request: 400 if "base64" in str(request) else give_verdict(request)) as server:
        explanation = judge(server, make_gui_episode(make_screenshot(1)), images=True)
    assert explanation.startswith("Fine.") and "saw 0 of this episode's 1 image" in explanation
