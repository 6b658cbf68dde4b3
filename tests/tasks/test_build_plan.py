"""A build runs only the lines that it must, and its tag changes with all that those lines read."""

import pytest

from lorimer.tasks.docker.build_plan import apply_mirrors_to_dockerfile, plan_build, split_dockerfile
from lorimer.tasks.docker.image import read_dockerfile
from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task


@pytest.mark.parametrize(
    ("ending", "rest"),
    [
        ("RUN a\n# fixtures\nWORKDIR /b\ncopy c .", "# fixtures\nWORKDIR /b\ncopy c ."),
        ("COPY c .\nRUN a", ""),
        ("RUN a \\\n  copy c .\nCOPY d .", "COPY d ."),
        ("RUN <<END\nCOPY c .", ""),
        ("COPY --chown=me c .", ""),
        ("COPY c $HOME", ""),
    ],
)
def test_only_plain_lines_at_the_end_are_left_out_of_a_build(ending, rest):
    assert split_dockerfile(f"FROM a\n{ending}\n")[1] == rest


@pytest.mark.parametrize("source", ["setup/", "set*", ".", '["setup", "/"] #'])
def test_an_images_tag_follows_the_files_that_its_build_reads(tmp_path, source):
    def tag(name, **texts):
        files = {
            "Dockerfile": f"FROM a\nCOPY {source} /\nRUN /run\nCOPY note .",
            "setup/run": "a",
            "note": "a",
        } | texts
        task = load_task(
            make_task(tmp_path / name, {f"environment/{key}": text for key, text in files.items()})
        )
        return plan_build(read_dockerfile(task), task.folder / "environment", []).digest

    assert tag("first") == tag("same") != tag("other", **{"setup/run": "b"})
    assert (tag("first") == tag("fixture", note="b")) == source.startswith("set")


def test_mirrors_replace_base_images_and_not_stages():
    text = "FROM --platform=x python:3 as build\nFROM build\nfrom scratch\nFROM debian:12\n"
    mirrored = apply_mirrors_to_dockerfile(text, ["debian:12=own/debian", "*=mirror/*"])
    assert (
        mirrored == "FROM --platform=x mirror/python:3 AS build\nFROM build\nfrom scratch\nFROM own/debian\n"
    )
