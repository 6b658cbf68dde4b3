import asyncio
from pathlib import Path

import pytest

from lorimer.config.loading import build_config
from lorimer.gateway.conversation import ToolCall
from lorimer.harness.harness_set import resolve_harnesses
from lorimer.harness.whitebox.space import HELD_OUT_HARNESSES, TRAIN_HARNESSES
from lorimer.harness.whitebox.space_file import read_space
from lorimer.harness.whitebox.tools import ToolSet
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.harnesses import LOOP_RECIPE
from support.runs import read_groups
from support.tasks import make_task

EXAMPLE = Path(__file__).parents[2] / "examples/harnesses/levels.toml"


def shown(lorimer, name, *flags):
    return lorimer("harness", "show", name, "--json", *flags).json()


def resolve(*overrides):
    config = build_config({"model": "m"}, "config", [f"harness.{one}" for one in overrides]).config
    return resolve_harnesses(config.harness, config.seed)


def test_show_prints_what_a_users_levels_make_the_model_see(lorimer, tmp_path):
    task = make_task(tmp_path, {"instruction.md": "Mind ${output}."})
    calls = shown(lorimer, "s3t3o3c0w0l1", "--space", EXAMPLE, "--task", task)["calls"]
    system, asked, _, first, _, failed = (message["content"] for message in calls[2]["messages"])
    assert system.startswith("You operate") and asked == "Ticket from the operations team:\nMind ${output}."
    assert first == '{"exit_code": 0, "stdout": "turn 1"}' and failed.startswith('{"exit_code": 1')
    assert [tool["name"] for tool in calls[0]["tools"]] == ["Terminal", "Search"]


def test_a_new_factor_is_off_at_level_0(lorimer):
    assert shown(lorimer, "S1T2O1C2W2L0", "--space", EXAMPLE) == shown(lorimer, "S1T2O1C2W2")


def test_show_follows_an_episode_through_its_compaction_in_the_models_template(lorimer, tiny_model):
    before, after = lorimer("harness", "show", "S0T0O2C1W2", "--model", tiny_model).out.split("then becomes")
    assert "<|im_start|>system" in after and "Earlier turns: (its summary)" in after
    assert "Progress check" in before and ">turn 1<" in before and ">turn 1<" not in after


@pytest.mark.parametrize(("level", "example"), [("E0", "ls"), ("E1", "<command>")])
def test_a_level_can_show_the_placeholder_that_real_harnesses_get(lorimer, tiny_model, level, example):
    space = EXAMPLE.with_name("placeholder.toml")
    printed = lorimer("harness", "show", f"S0T0O0C0W0{level}", "--space", space, "--model", tiny_model).out
    assert f"Example:\n```bash\n{example}\n```" in printed and printed.count("Example:") == 1


def test_show_runs_a_black_box_to_see_its_prompt(lorimer, tmp_path):
    (tmp_path / "mine.toml").write_text(LOOP_RECIPE)
    printed = lorimer("harness", "show", tmp_path / "mine.toml", "--task", make_task(tmp_path / "task")).out
    assert "sh(line)" in printed and "[user]\nCreate the file done." in printed


def test_a_users_tool_gets_its_arguments_as_text(tmp_path):
    tool_set = ToolSet(read_space(str(EXAMPLE)).build_options("S0T3O0C0W0"), 0)
    calls = [
        ToolCall("Terminal", {"command": "echo '$(touch x);' > a"}),
        ToolCall("Search", {"pattern": "$(touch x);"}),
    ]

    async def go():
        async with BubblewrapSandboxes(SandboxConfig()).open(load_task(make_task(tmp_path))) as sandbox:
            results = [
                await tool_set.execute(call, lambda command: sandbox.run(command, 10)) for call in calls
            ]
            return results[-1].output, (await sandbox.run("ls", 10)).output

    assert asyncio.run(go()) == ("./a:1:$(touch x);\n", "a\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no level"),
        ("format = 2\n[S3]", "reads format 1"),
        ("[S1]\nsystem_prompt = 'a'", "S1 is built in"),
        ("[L0]\nreminder = 'a'", "number its levels from L1"),
        ("[mine]\nreminder = 'a'", "like [S3]"),
        ("[S3]\nsystem_promt = 'a'", "S3.system_promt: unknown key; did you mean system_prompt?"),
        ("[S3]\nkept_turns = 2", "belongs to the factor C"),
        ("[L1]\ntask = 'a ${task}'\n[M1]\ntask = 'b ${task}'", "M1.task: that belongs to the factor L"),
        ("[C3]\nkept_turns = 5", "C3 changes nothing: it is the same as C1"),
        ("[L1]\nabout = 'a'", "L1 changes nothing"),
        ("[C3]\nsummary_file = '/tmp/a'", "does nothing without kept_turns"),
        ("[O3]\nobservation = '${stdout}'", "unknown variable stdout"),
        ("[L1]\ntask = 'Guess.'", "must hold ${task}"),
        ("[T3]\ntools = ['read']", "must hold bash"),
        ("[T3]\ntool_names = {read = 'bash'}", "two of its tools have the same name"),
        ("[L1]\nextra_tools = [{name = 'run', description = 'a'}]", "another tool can be called run"),
    ],
)
def test_a_mistake_in_the_file_is_named(lorimer, tmp_path, text, cause):
    (tmp_path / "levels.toml").write_text(text)
    result = lorimer("harness", "select", "--space", tmp_path / "levels.toml")
    assert result.code == 2 and "levels.toml: " in result.err and cause in result.err


def test_each_ablation_is_a_setting():
    assert (resolve().train, resolve().held_out) == (list(TRAIN_HARNESSES), list(HELD_OUT_HARNESSES))
    for settings, size in ((["train=S0T0O0C0W0"], 1), (["subset=random"], 18), (["size=27"], 27)):
        assert (len(resolve(*settings).train), resolve(*settings).held_out) == (
            size,
            list(HELD_OUT_HARNESSES),
        )
    assert resolve("subset=random").train != resolve().train
    assert (len(set(resolve("subset=all").train)), resolve("subset=all").held_out) == (243, [])
    assert len(resolve("subset=all", "held_out=S0T0O0C0W0,codex").train) == 242
    assert HELD_OUT_HARNESSES[0] not in resolve(f"train={HELD_OUT_HARNESSES[0]}").held_out
    assert TRAIN_HARNESSES[0] not in resolve(f"held_out={TRAIN_HARNESSES[0]}").train


@pytest.mark.slow
def test_a_run_keeps_its_levels_and_hands_them_to_its_model(lorimer, tiny_config, tmp_path):
    levels = tmp_path / "levels.toml"
    run = tmp_path / "run"
    levels.write_text("[L1]\nreminder = 'Hurry.'\nsystem_note = 'Be brief.'")
    settings = f"harness.space={levels} harness.train=S0T0O0C0W0L1"
    settings += " rounds=1 train.steps=1 warm_start.demonstrations=0"
    command = ("run", tiny_config, "--out", run, *(f"--set={one}" for one in settings.split()))
    assert lorimer(*command).code == 0
    episode = read_groups(run, "round-1/rollout/batch-0001.json")[0][0]
    assert episode["transcript"][0]["text"].endswith("\nBe brief.")
    levels.write_text("[L1]\nreminder = 'Slow down.'")
    assert "other levels in harness.space" in lorimer(*command).err
    scored = lorimer("eval", "--model", run / "model", "--tasks", run, "--harness", "S0T0O0C0W0L1", "--json")
    assert [(row["harness"], row["seen"]) for row in scored.json()["evaluations"]] == [("S0T0O0C0W0L1", True)]
