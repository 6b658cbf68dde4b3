"""Each kind of file, as people save it, gives the clean result or a message with the cause."""

import json
import os

import pytest

from lorimer.config.loading import load_config
from lorimer.core.errors import InputError
from lorimer.curriculum.seed_file import read_seeds
from lorimer.harness.recipes.recipe import STOCK
from lorimer.harness.recipes.recipe_file import read_recipe
from lorimer.harness.whitebox.space_file import read_space
from lorimer.sandbox.commands import normalize_script
from lorimer.synthesis.writers.model_free.varying import list_renamable_files
from lorimer.tasks.docker.image import read_image
from lorimer.tasks.harbor.reader import load_task
from lorimer.tasks.importers.importing import import_tasks
from support.tasks import make_task

WORDS = "café au lait"


def imported(kind, source):
    out = source.with_name("out")
    outcome = import_tasks(kind, source, out)
    if outcome.refused:
        raise InputError(str(outcome.refused))
    return load_task(out / outcome.imported[0])


def line_of(**row):
    return json.dumps(row, ensure_ascii=False) + "\n"


PROBLEM = {"task_id": "a", "prompt": WORDS, "entry_point": "f", "canonical_solution": "", "test": ""}
# By its place in a task's folder: the text, and how WORDS is read back from it.
FILES = {
    "run.toml": (f'model = "{WORDS}"\nrounds = 3\n', lambda file: load_config(file).config.model),
    "recipe.toml": (f'command = "{WORDS}"\n', lambda file: read_recipe(str(file), STOCK).command),
    "levels.toml": (
        f'[S3]\nreminder = "{WORDS}"\n',
        lambda file: read_space(str(file)).added["S3"].traits["reminder"],
    ),
    "task.toml": (f'[metadata]\nby = "{WORDS}"\n', lambda file: load_task(file.parent).metadata["by"]),
    "instruction.md": (f"{WORDS}\n", lambda file: load_task(file.parent).instruction),
    "environment/Dockerfile": (
        f'FROM a\nENV B=1 \\\n  A="{WORDS}"\n',
        lambda file: read_image(load_task(file.parents[1])).env["A"],
    ),
    "environment/compose.yaml": (
        f'services:\n  main:\n    environment:\n      A: "{WORDS}"\n',
        lambda file: load_task(file.parents[1]).env["A"],
    ),
    "rates.csv": (f"task,attempts,passes\n{WORDS},8,3\n", lambda file: read_seeds(file)[0].task),
    "rates.jsonl": (line_of(task=WORDS, attempts=8, passes=3), lambda file: read_seeds(file)[0].task),
    "tasks.jsonl": (
        line_of(image="a", instruction=WORDS, test="true"),
        lambda file: imported("jsonl", file).instruction,
    ),
    "humaneval.jsonl": (
        line_of(**PROBLEM),
        lambda file: imported("humaneval", file).instruction.split("\n")[-2],
    ),
}
ROWS = ["tasks.jsonl", "humaneval.jsonl"]
TOML = [name for name in FILES if name.endswith(".toml")]
PARSED = [*TOML, *ROWS, "rates.jsonl", "environment/compose.yaml"]


def read(folder, name, form):
    text, reader = FILES[name]
    return reader(make_task(folder / "task", {name: form(text)}) / name)


def cases(forms):
    return [
        pytest.param(name, *rest, id=f"{title}-{name}")
        for title, (names, *rest) in forms.items()
        for name in names
    ]


READ = {
    "clean": (FILES, str),
    "bom": (FILES, lambda text: text.encode("utf-8-sig")),
    "utf-16": (FILES, lambda text: text.replace("\n", "\r\n").encode("utf-16")),
    "crlf": (FILES, lambda text: text.replace("\n", "\r\n")),
    "cr": (FILES, lambda text: text.replace("\n", "\r")),
    "no-last-newline": (FILES, str.rstrip),
    "blank-lines": (FILES, lambda text: f"\n{text}\n  \n\n"),
    "utf-16-big-endian": (FILES, lambda text: f"\ufeff{text}".encode("utf-16-be")),
    "semicolons": (["rates.csv"], lambda text: text.replace(",", ";")),
    "tabs": (["rates.csv"], lambda text: text.replace(",", "\t")),
    "no-break-spaces": (["rates.csv"], lambda text: text.replace(",", "\u00a0,")),
    "form-feed": (["environment/Dockerfile"], lambda text: text.replace("\n", "\n\f", 1)),
}
REFUSED = {
    "windows-1252": (FILES, lambda text: text.encode("cp1252"), r"UTF-8: line \d has the byte 0xE9"),
    "gbk": (FILES, lambda text: text.replace(WORDS, "创建文件").encode("gbk"), "not text in UTF-8"),
    "stray-byte": (FILES, lambda text: text.encode().replace(b" au", b"\x92"), "the byte 0x92"),
    "cut-utf-16": (FILES, lambda text: text.encode("utf-16")[:-1], "not text"),
    "utf-16-without-bom": (FILES, lambda text: text.encode("utf-16-le"), "UTF-8"),
    "office-file": (FILES, lambda text: b"PK\x03\x04\x14\x00\x06\x00" + text.encode(), "UTF-8"),
    "rich-text": (FILES, lambda text: "{\\rtf1\\ansi " + text, "not plain text"),
    "fence": ([name for name in FILES if name != "instruction.md"], "```\n{}```\n".format, "Markdown fence"),
    "smart-quotes": (
        [*PARSED, "environment/Dockerfile"],
        lambda text: text.replace('"', "\u201c", 1).replace('"', "\u201d", 1),
        "left double quotation mark",
    ),
    "smart-last-quote": (TOML, lambda text: text.replace('"\n', "\u201d\n"), "right double quotation mark"),
    "no-break-space": (PARSED, lambda text: text.replace(' "', '\u00a0"'), "no-break space"),
    "windows-path": (TOML, lambda text: text.replace(WORDS, "C:\\Users\\me"), "single quotes"),
    "tab-indent": (["environment/compose.yaml"], lambda text: text.replace("  ", "\t"), "line 2: .* a tab"),
    "array": (ROWS, "[\n{}]\n".format, "JSON array"),
    "broken-line": (ROWS, lambda text: f"{text}\n{text[:-2]},}}", "row 3.*not valid JSON at column"),
    "comment": (["rates.jsonl"], "// mine\n{}".format, "line 1: not valid JSON"),
    "null": (["humaneval.jsonl"], lambda text: text.replace(f'"{WORDS}"', "null"), "no 'prompt'"),
}


@pytest.mark.parametrize(("name", "form"), cases(READ))
def test_a_usual_form_gives_the_clean_result(tmp_path, name, form):
    assert read(tmp_path, name, form) == WORDS


@pytest.mark.parametrize(("name", "form", "cause"), cases(REFUSED))
def test_another_form_is_refused_with_its_cause(tmp_path, name, form, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, form)


@pytest.mark.parametrize("name", [name for name in FILES if name not in (*ROWS, "environment/compose.yaml")])
def test_a_folder_in_place_of_a_file_is_named(tmp_path, name):
    file = make_task(tmp_path, {name: None}) / name
    file.mkdir(parents=True)
    with pytest.raises(InputError, match=f"{name} is a folder"):
        FILES[name][1](file)


@pytest.mark.parametrize("name", FILES)
def test_a_pipe_in_place_of_a_file_is_named(tmp_path, name):
    file = make_task(tmp_path, {name: ""}) / name
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(InputError, match=f"{name} is (a pipe|neither a file)"):
        FILES[name][1](file)


@pytest.mark.parametrize("name", ["instruction.md.txt", "Instruction.md"])
def test_a_name_from_windows_is_pointed_out(tmp_path, name):
    with pytest.raises(InputError, match=f"is missing; rename {name}"):
        load_task(make_task(tmp_path, {"instruction.md": None, name: WORDS}))


def test_compose_takes_anchors_and_quoted_numbers(tmp_path):
    text = "x-db: &db {image: a, healthcheck: {retries: '2', interval: 1s}}\nservices: {db: {<<: *db}}"
    (sidecar,) = load_task(make_task(tmp_path, {"environment/compose.yaml": text})).sidecars
    assert (sidecar.image, sidecar.start_seconds) == ("a", 3)


def test_a_script_from_windows_keeps_its_other_bytes():
    script = "#!/bin/bash\ngrep 完成 log\n".encode("gbk")
    assert normalize_script(script.replace(b"\n", b"\r\n")) == script


def test_a_solution_must_be_text_and_a_test_script_need_not(tmp_path):
    script = "#!/bin/bash\n# café\n".encode("cp1252")
    assert load_task(make_task(tmp_path, {"tests/test.sh": script})).has_oracle
    with pytest.raises(InputError, match=r"solve\.sh is not text in UTF-8: line 2"):
        load_task(make_task(tmp_path, {"solution/solve.sh": script}))


def test_a_stray_byte_far_into_a_file_of_rows_is_given_its_line(tmp_path):
    line = line_of(image="a", instruction=WORDS * 20, test="true").encode()
    (tmp_path / "in.jsonl").write_bytes(line * 999 + b"\x92\n")
    with pytest.raises(InputError, match="line 1000 has the byte 0x92"):
        imported("jsonl", tmp_path / "in.jsonl")


def test_a_damaged_script_in_utf_16_is_refused():
    with pytest.raises(InputError, match="damaged UTF-16"):
        normalize_script("#!/bin/bash\n".encode("utf-16")[:-1])


def test_a_fixture_that_is_not_text_does_not_stop_a_rewrite(tmp_path):
    files = {
        "instruction.md": "Turn notes.txt into report.txt.",
        "environment/Dockerfile": "FROM a\nCOPY make.sh /\nRUN /make.sh",
        "environment/make.sh": "echo café > notes.txt".encode("cp1252"),
    }
    assert list_renamable_files(load_task(make_task(tmp_path, files))) == ["report.txt"]
