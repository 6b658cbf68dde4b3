"""These helpers run one task under black-box harnesses, against a scripted model."""

import asyncio

from lorimer.harness.names import load_recipes, normalize_harness_name
from lorimer.rollout.black_box import install_black_boxes
from lorimer.rollout.episode import Assignment, EpisodeRunner
from lorimer.sandbox.bubblewrap.sandboxes import BubblewrapSandboxes
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from lorimer.training.packing import assign_passes, build_chains, pack_chains
from support.tasks import PASS_IF, make_task

NOTE_TASK = {
    "instruction.md": "--Follow note.txt; don't run $(this).\n",
    "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\nCOPY note.txt .\n",
    "environment/note.txt": "Write plum to out.txt\n",
    "solution/solve.sh": "#!/bin/bash\necho plum > out.txt\n",
    "tests/test.sh": PASS_IF.format('[ "$(cat /app/out.txt)" = plum ]'),
    "task.toml": "[agent]\ntimeout_sec = 600\n",
}
# The least that a harness can be: it runs the tool calls that it gets, until a reply has none.
LOOP_RECIPE = """
command = 'python3 "$HARNESS_HOME/loop.py"'
shell_tool = "sh"
memory_mb = 50

[files]
"loop.py" = '''
import json, os, subprocess, urllib.request
tool = {"name": "sh", "parameters": {"properties": {"line": {"type": "string"}}}}
messages = [{"role": "user", "content": open(os.environ["TASK_FILE"]).read()}]
while True:
    body = json.dumps({"messages": messages, "tools": [{"type": "function", "function": tool}]}).encode()
    call = urllib.request.Request("${GATEWAY_URL}/v1/chat/completions", body, {"x-api-key": "${EPISODE_KEY}"})
    messages.append(reply := json.load(urllib.request.urlopen(call))["choices"][0]["message"])
    for use in reply.get("tool_calls") or exit():
        line = json.loads(use["function"]["arguments"]).get("line", "false")
        messages.append({"role": "tool", "tool_call_id": use["id"], "content": subprocess.getoutput(line)})
'''
"""
# The same, from an image that tests/cluster/node/images.sh builds, and only with its licence.
PRIVATE_RECIPE = LOOP_RECIPE.replace(
    """command = 'python3 "$HARNESS_HOME/loop.py"'""",
    """command = '"$HARNESS_DIR/agent" "$HARNESS_HOME/loop.py"'\nsecrets = ["LICENCE"]\n"""
    'install = { image = "localhost/in-house:4.2", path = "/opt/in-house" }',
)


def fenced(tool, body):
    return f"```{tool}\n{body}\n```"


def run_episode(folder, harness, gateway, files=NOTE_TASK, max_turns=12, demonstrator=None, limits=None):
    boxes = install_black_boxes(load_recipes([str(harness)]), print)
    limits = limits or SandboxConfig()
    runner = EpisodeRunner(
        gateway,
        BubblewrapSandboxes(limits),
        max_turns,
        limits.command_seconds,
        boxes,
        demonstrator,
        sandbox_config=limits,
    )
    task = load_task(make_task(folder / "task", files))
    return asyncio.run(runner.run(Assignment("note", task, normalize_harness_name(str(harness)), 0, 0)))


def parents(episode):
    return [call.parent for call in episode.calls]


def results(episode):
    return [said.text for said in episode.transcript if said.role == "tool"]


def assert_each_sampled_token_is_trained_once(episode, engine):
    """What the trainer gets is, token for token, what the engine was given and what it said."""
    trained = []
    for tree in map(pack_chains, assign_passes(build_chains([episode]), 10**7, 1)[0]):
        for row, target in zip(tree.predicting_nodes, tree.targets.tolist(), strict=True):
            context = tree.tokens[: row + 1][tree.ends[: row + 1] > row]
            trained.append(hash((*context.tolist(), target)))
    sampled = [
        hash((*prompt, *tokens[: end + 1]))
        for prompt, tokens in zip(engine.prompts, engine.completions, strict=True)
        for end in range(len(tokens))
    ]
    assert sorted(trained) == sorted(sampled) and len(set(trained)) == len(trained)
