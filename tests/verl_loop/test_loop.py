from collections import Counter
from itertools import compress

import pytest
from transformers import AutoModelForCausalLM
from verl_loop.cluster import PROMPT_LENGTH, TEMPERATURE
from verl_loop.server import WEIGHTS_STEP

from lorimer.training.algorithms.grpo import GRPO
from lorimer.training.settings import TrainConfig
from support.models import plain_logprobs
from support.tasks import make_task

TOUCH = "```bash\ntouch done\n```"
PLAIN = "S0T0O0C0W0"


@pytest.fixture
def task(tmp_path):
    return make_task(tmp_path / "task")


def assert_trained_as_sampled(sequences, served):
    sampled = [(*prompt, *reply[: at + 1]) for _, prompt, reply in served for at in range(len(reply))]
    assert Counter(token for one in sequences for token in one.trained) == Counter(sampled)
    assert all(len(one.prompt) <= PROMPT_LENGTH for one in sequences)


def test_logprobs_are_those_of_plain_transformers_at_verls_temperature(cluster, task, tiny_model):
    sequences = cluster.step(task, "S1T1O1C0W1", group_size=2)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    assert len(sequences) == 2
    assert len(cluster.served) >= 4  # each plans, then acts
    assert_trained_as_sampled(sequences, cluster.served)
    for one in sequences:
        expected = plain_logprobs(model, one.prompt, one.response, TEMPERATURE).tolist()
        assert list(compress(one.logprobs, one.mask)) == pytest.approx(
            list(compress(expected, one.mask)), abs=1e-3
        )
        assert one.tag["min_global_steps"] == one.tag["max_global_steps"] == WEIGHTS_STEP


def test_a_group_shares_its_tool_names_and_each_episode_has_one_request_id(cluster, task):
    cluster.step(task, "S0T2O0C0W1", group_size=3, replies=["Done"])
    assert list(Counter(request for request, _, _ in cluster.served).values()) == [2, 2, 2]
    assert len({tuple(prompt) for _, prompt, _ in cluster.served}) == 2


def test_an_episode_that_branches_counts_once_in_its_group(cluster, task):
    sequences = cluster.step(task, "S0T0O0C2W0", group_size=3, replies=["No", "No", *[TOUCH] * 6, "Done"])
    assert_trained_as_sampled(sequences, cluster.served)
    assert sorted(one.reward for one in sequences) == [0, 0, 1, 1]
    assert len({one.episode for one in sequences if one.reward}) == 1
    expected = GRPO(TrainConfig()).compute_advantages([0, 1, 0], [0, 1, 0])
    for one in sequences:
        assert one.advantages == pytest.approx([expected[int(one.reward)]] * sum(one.mask), abs=1e-4)


def test_claude_code_solves_a_task(cluster, task):
    sequences = cluster.step(task, "claude-code:compact", replies=[TOUCH.replace("bash", "Bash"), "Done"])
    assert [one.facts for one in sequences] == [{"passed": 1, "ending": "finished", "sequences": 1}]
    assert_trained_as_sampled(sequences, cluster.served)


def test_a_recipe_file_runs(cluster, task, tmp_path):
    (tmp_path / "mine.toml").write_text(r"""
format = 1
command = '''
body='{"model": "policy", "messages": [{"role": "user", "content": "Hello"}]}'
exec 3<> "/dev/tcp/127.0.0.1/${GATEWAY_URL##*:}"
printf 'POST /v1/chat/completions HTTP/1.0\r\nAuthorization: Bearer %s\r\nContent-Length: %s\r\n\r\n%s' \
  "$EPISODE_KEY" "${#body}" "$body" >&3
grep -q Proceed <&3 && touch done
'''
""")
    sequences = cluster.step(task, tmp_path / "mine.toml", replies=["Proceed"])
    assert [one.reward for one in sequences] == [1]
    assert_trained_as_sampled(sequences, cluster.served)


def test_a_crash_and_an_abort_are_run_again(cluster, task):
    sequences = cluster.step(task, PLAIN, replies=[TOUCH, "Done"], faults=["crash", "abort"])
    assert [one.reward for one in sequences] == [1]
    assert_trained_as_sampled(sequences, cluster.served)


def test_an_episode_that_fails_three_times_is_left_out_and_never_a_zero(cluster, task):
    sequences = cluster.step(task, PLAIN, group_size=2, replies=[TOUCH, "Done"], faults=["crash"] * 5)
    assert [one.reward for one in sequences] == [1]


def test_a_step_whose_prompts_never_fit_stops_the_trainer(cluster, tmp_path):
    task = make_task(tmp_path / "task", {"instruction.md": "x " * 20000})
    with pytest.raises(RuntimeError, match="no materializable trajectories"):
        cluster.step(task, PLAIN, replies=["Done"])
    assert cluster.served == []
