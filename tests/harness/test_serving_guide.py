"""The guide's commands point each real harness at a gateway."""

import re
from pathlib import Path

import pytest
import tomlkit

from lorimer.harness.names import load_recipes
from support.harnesses import run_episode
from support.models import scripted_gateway

GUIDE = (Path(__file__).parents[2] / "docs/guides/serving.md").read_text()
SECTIONS = re.findall(r"^## ([^\n]+)\n[^#`]*```bash\n(.*?)```", GUIDE, re.MULTILINE | re.DOTALL)
COMMANDS = {title.lower().replace(" ", "-"): commands for title, commands in SECTIONS}
SET_UP = "export URL=$GATEWAY_URL KEY=$EPISODE_KEY PATH=$HARNESS_DIR/bin:$PATH\nexec < /dev/null\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["claude-code", "codex", "gemini-cli", "openclaw", "opencode", "qwen-code"])
def test_a_harness_gets_a_reply(tmp_path, name):
    install = load_recipes([name])[name].install.model_dump(exclude_defaults=True)
    recipe = {"command": SET_UP + COMMANDS[name], "memory_mb": 3000, "install": install}
    (tmp_path / "guide.toml").write_text(tomlkit.dumps(recipe))

    gateway = scripted_gateway(lambda prompt: "Hello.", context_tokens=200_000)
    episode = run_episode(tmp_path, tmp_path / "guide.toml", gateway)
    assert episode.ending == "finished", episode.evidence.harness_output
    assert "Say hello." in gateway.engine.text(-1)
