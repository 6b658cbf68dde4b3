"""What users type gives a result or an InputError."""

from contextlib import suppress

from hypothesis import example, given
from hypothesis import strategies as st
from properties.texts import near

from lorimer.config import Config
from lorimer.config_file import build_config, flatten
from lorimer.errors import InputError
from lorimer.harness.names import HarnessSpec
from lorimer.pipelines.cron import checked_cron
from lorimer.tasks.git import Repository

KEYS = sorted(flatten(Config(model="m").model_dump()))
SECTIONS = sorted({key.rpartition(".")[0] for key in KEYS} - {""})
VALUES = ["3", "0.5", "true", "word", "[1, 2]", '["codex"]', "{a = 1}", '{"a": {"b": 1}}', "http://host:1/v1"]
LOCATIONS = ["https://host/a.git#main:tasks", "git@host:a/b.git#v1.0", "git+ssh://git@host:22/a#:b/"]


@given(near(["0 2 * * sat", "*/5 1-3,7 30 jan-mar *", "0 0 31 2,4 *", "@daily"], *"*/,-019 ", "feb", "sun"))
@example("9" * 5000 + " * * * *")
def test_a_cron_line_is_refused_or_comes_out_in_a_form_that_stays(text):
    try:
        line = checked_cron(text)
    except InputError:
        return
    assert checked_cron(line) == line and len(line.split(" ")) == 5 and line.isascii()


@given(near(["S0T1O2C0W1", "codex:compact", "my/own.toml:short"], *"STOCWX019:/", ".toml", "claude-code"))
def test_a_harness_name_is_refused_or_comes_out_in_a_form_that_stays(text):
    try:
        spec = HarnessSpec.parse(text)
    except InputError:
        return
    assert HarnessSpec.parse(str(spec)).name == spec.name


@given(
    st.sampled_from(KEYS) | st.sampled_from(SECTIONS) | near(KEYS, ".", "="),
    near(VALUES, *"[]{}=,.-1", "nan", "inf", "1e999", "2026-01-01", "null"),
)
@example("rounds", "9" * 5000)
@example("rounds", "{a=" * 5000)
def test_an_override_is_refused_or_gives_a_config_that_can_be_stored(key, value):
    with suppress(InputError):
        config = build_config({"model": "m"}, "config.toml", [f"{key}={value}"]).config
        assert Config.model_validate_json(config.model_dump_json()) == config


@given(near(LOCATIONS, *"#:@/-", "..", "https://", "me:secret@", "--upload-pack=a"))
def test_a_git_location_never_gives_git_an_option_or_a_password(text):
    with suppress(InputError):
        if found := Repository.named(text):
            assert not found.url.startswith("-") and not found.ref.startswith("-")
            assert "://me:secret@" not in found.url and not found.folder.startswith("/")
