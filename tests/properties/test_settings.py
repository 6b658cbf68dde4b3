"""What users type gives a result or an InputError."""

from hypothesis import example, given
from hypothesis import strategies as st
from properties.texts import may_be_refused, near

from lorimer.config.loading import build_config, flatten_settings
from lorimer.config.whole import Config
from lorimer.core.errors import InputError
from lorimer.deploy.pipelines.cron import parse_cron
from lorimer.harness.names import HarnessSpec
from lorimer.tasks.sources.git import Repository

KEYS = sorted(flatten_settings(Config(model="m").model_dump()))
SECTIONS = sorted({key.rpartition(".")[0] for key in KEYS} - {""})
VALUES = ["3", "0.5", "true", "word", "[1, 2]", '["codex"]', "{a = 1}", '{"a": {"b": 1}}', "http://host:1/v1"]
LOCATIONS = ["https://host/a.git#main:tasks", "git@host:a/b.git#v1.0", "git+ssh://git@host:22/a#:b/"]
CRON_LINES = ["0 2 * * sat", "*/5 1-3,7 30 jan-mar *", "0 0 30 2,4 *", "@daily"]
HARNESSES = ["S0T1O2C0W1", "codex:compact", "my/own.toml:short"]
GOOD_OVERRIDES = [("rounds", "3"), ("episode.temperature", "0.5"), ("harness.train", '["codex"]')]


def accepted(parse, text):
    try:
        return parse(text)
    except InputError as error:
        raise AssertionError(f"{text!r} is our own output, but is refused") from error


@given(near(CRON_LINES, *"*/,-019 ", "31", "feb", "sun"))
@example("9" * 5000 + " * * * *")
@example("0 0 31 2,4 *")
@example(CRON_LINES[0])
def test_a_cron_line_is_refused_or_comes_out_in_a_form_that_stays(text):
    with may_be_refused(InputError, unless=text in CRON_LINES):
        line = parse_cron(text)
        assert len(line.split(" ")) == 5 and line.isascii()
        assert accepted(parse_cron, line) == line


@given(near(HARNESSES, *"STOCWX019:/", ".toml", "claude-code"))
@example(HARNESSES[0])
def test_a_harness_name_is_refused_or_comes_out_in_a_form_that_stays(text):
    with may_be_refused(InputError, unless=text in HARNESSES):
        spec = HarnessSpec.parse(text)
        assert accepted(HarnessSpec.parse, str(spec)).name == spec.name


@given(
    st.sampled_from(KEYS) | st.sampled_from(SECTIONS) | near(KEYS, ".", "="),
    near(VALUES, *"[]{}=,.-1", "nan", "inf", "1e999", "2026-01-01", "null"),
)
@example("rounds", "9" * 5000)
@example("rounds", "{a=" * 5000)
@example(*GOOD_OVERRIDES[0])
@example(*GOOD_OVERRIDES[1])
@example(*GOOD_OVERRIDES[2])
def test_an_override_is_refused_or_gives_a_config_that_can_be_stored(key, value):
    with may_be_refused(InputError, unless=(key, value) in GOOD_OVERRIDES):
        config = build_config({"model": "m"}, "config.toml", [f"{key}={value}"]).config
        assert Config.model_validate_json(config.model_dump_json()) == config


@given(near(LOCATIONS, *"#:@/-", "..", "https://", "me:secret@", "--upload-pack=a"))
@example(LOCATIONS[0])
def test_a_git_location_never_gives_git_an_option_or_a_password(text):
    with may_be_refused(InputError, unless=text in LOCATIONS):
        found = Repository.parse(text)
        assert found or text not in LOCATIONS
        if found:
            assert not found.url.startswith("-") and not found.ref.startswith("-")
            assert "://me:secret@" not in found.url and not found.folder.startswith("/")
