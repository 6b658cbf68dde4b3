"""A Dockerfile is either interpreted as Docker's reference says, or left to a container."""

import asyncio

import pytest

from lorimer.core.errors import TaskError
from lorimer.sandbox.bubblewrap.host_image import read_host_image
from lorimer.sandbox.bubblewrap.root_folder import RootFolder
from lorimer.sandbox.container.images import ImageCache, ImageInfo
from lorimer.tasks.docker.build_plan import plan_build, split_dockerfile
from lorimer.tasks.docker.image import read_image, read_unbuilt_image
from lorimer.tasks.editing import add_fixtures
from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task

FILES = ("a.txt", "b.txt", "a[0].txt", "two words", "sub/c.txt", "sub/deep/d.txt")

# The lines after FROM, and the value that they give V.
VALUES = [
    ("ENV A=1\nENV V=${A:+yes}${B:+no}", "yes"),
    ("ENV A=\nENV V=${A-no}${B-yes}${A+!}${A:-?}", "yes!?"),
    ("ENV A=1\nENV V=${B:-${C:-$A}}", "1"),
    ("ENV V=${B:-'a b'}", "a b"),
    ("ENV A=1\nENV A=2 V=$A", "1"),
    ("ENV V a   b", "a   b"),
    ("ENV A=1\nENV V=\\\\$A", "\\1"),
    ("ENV A=1\nENV V=\"\\$A \\n $A\"'$A'", "$A \\n 1$A"),
    ("ENV V=$1a$$b$", "ab$"),
    ("ENV V=$HOME$TAR_OPTIONS/bin", "/bin"),
    ("ENV V=a\\\\\nENV W=b", "a\\"),
    ("ENV V=a\\\n# why\n\nb\\", "ab"),
    ("ENV V=$GLOBAL", ""),
    ("ARG GLOBAL\nENV V=$GLOBAL", "before"),
    ("ARG A=1\nENV A=2\nENV V=$A", "2"),
]
# The lines after WORKDIR /app, the .dockerignore, and the files that they put into /app.
COPIES = [
    ("COPY **/*.txt .", "", ["c.txt"]),
    ("COPY [^a].txt .", "", ["b.txt"]),
    ("COPY [!a].txt .", "", ["a.txt"]),
    ("COPY a[[]0].txt .", "", ["a[0].txt"]),
    ("COPY a.txt gone* ./", "", ["a.txt"]),
    ("COPY a.txt new/.", "", ["new/a.txt"]),
    ("COPY link .", "", ["link"]),
    ('COPY ["two words", "\'new\'/"]', "", ["new/two words"]),
    ("WORKDIR x  y\nCOPY a.txt .", "", ["x  y/a.txt"]),
    ("COPY . .", "*\n! a.txt", ["a.txt"]),
    ("COPY *.txt ./", "a\\[0\\].txt", ["a.txt", "b.txt"]),
    ("COPY *.txt ./", "[a ]*", ["b.txt"]),
    ("COPY ?.txt ./", "[^a].txt", ["a.txt"]),
    ("COPY ?.txt ./", "A.TXT", ["a.txt", "b.txt"]),
    ("COPY a.txt //app//new/a\nCOPY b.txt new", "", ["new/a", "new/b.txt"]),
    ("COPY sub .", "**/c.txt\n*\n!sub", ["c.txt", "deep/d.txt"]),
    ("COPY sub .", "**/deep", ["c.txt"]),
    ("COPY sub .", "sub/**\n!**/d.txt", ["deep/d.txt"]),
]


def make_task_with(folder, dockerfile, rules="", **files):
    context = {"Dockerfile": dockerfile, ".dockerignore": rules, **dict.fromkeys(FILES, "text"), **files}
    make_task(folder, {f"environment/{name}": text for name, text in context.items()})
    (folder / "environment/link").symlink_to("b.txt")
    return load_task(folder)


def build_root(image, folder):
    root = RootFolder(folder / "root", owner=None)
    root.create_empty()
    root.build(image)
    return root.path / "app"


def list_files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(("lines", "value"), VALUES)
def test_a_variable_has_dockers_value(tmp_path, lines, value):
    task = make_task_with(tmp_path, f"ARG GLOBAL=before\nFROM debian:bookworm\n{lines}")
    assert read_image(task).env["V"] == value


@pytest.mark.parametrize(("lines", "rules", "files"), COPIES)
def test_a_copy_gives_dockers_files(tmp_path, lines, rules, files):
    task = make_task_with(tmp_path / "task", f"FROM debian:bookworm\nWORKDIR /app\n{lines}", rules)
    assert list_files(build_root(read_image(task), tmp_path)) == files


def test_chmod_adds_only_the_bits_that_it_names_and_a_volume_is_a_folder(tmp_path):
    task = make_task_with(tmp_path / "task", "FROM a\nCOPY --chmod=u+x a.txt /app/\nVOLUME /app/data")
    (task.build_context / "a.txt").chmod(0o640)
    app = build_root(read_image(task), tmp_path)
    assert (app / "a.txt").stat().st_mode & 0o777 == 0o740
    assert (app / "data").is_dir()


@pytest.mark.parametrize(
    "dockerfile",
    [
        "# escape=`\nFROM debian\nENV V=a\\b",
        "# syntax=example.com/other\nFROM debian",
        "FROM debian\nENV A=a.txt\nENV V=${A%.txt}",
        "FROM debian\nARG TARGETARCH\nWORKDIR /$TARGETARCH",
        "FROM debian\nENV A=1\nARG A=2\nWORKDIR /$A",
        "FROM golang\nWORKDIR $GOPATH/src",
        "FROM python:3.12\nENV V=$PYTHON_VERSION",
        "FROM debian\nCOPY --chown=me a.txt /app/",
        "FROM debian\nCOPY --chmod=700 sub /app/",
        "FROM debian\nCOPY a.txt b.txt /app",
        "FROM debian\nCOPY a.txt <<END /app/\nCMD a\nEND",
        "FROM debian\nADD git@example.com:team/code.git /app",
        "FROM debian\nADD data.tar.zst /app",
        "FROM debian\nCOPY gone* /app/",
        "FROM debian\nCOPY folder-link/* a.txt /app/",
        "FROM debian\nCOPY a.txt /app\nCOPY sub /app",
        "FROM debian\nCOPY . /app\nCOPY a.txt /app/link",
        "FROM debian\nWORKDIR /app\nCOPY --link a.txt /app",
        "FROM golang\nCOPY a.txt .",
        "FROM golang\nWORKDIR src",
        "FROM debian\nCOPY a.txt /app/\nRUN chmod -R 600 /app\nCOPY b.txt /app/",
    ],
)
@pytest.mark.parametrize("accepts_simple_runs", [False, True])
def test_what_is_not_read_exactly_needs_a_container(tmp_path, dockerfile, accepts_simple_runs):
    task = make_task_with(tmp_path, dockerfile, **{"data.tar.zst": b"\x28\xb5\x2f\xfd"})
    (task.build_context / "folder-link").symlink_to("sub")
    with pytest.raises(TaskError, match="needs a container"):
        read_host_image(task, accepts_simple_runs)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ENV V", "NAME=value"),
        ("ENV V=${A", "malformed"),
        ("ARG =a", "NAME=value"),
        ("COPY a.txt gone/* /app/", "copies gone, which is not in"),
        ('COPY "two words" /app/', 'a closing " is missing'),
        ("COPY sub /app", "copies sub, which is not in"),
    ],
)
def test_what_docker_refuses_is_refused(tmp_path, line, cause):
    with pytest.raises(TaskError, match=cause):
        read_image(make_task_with(tmp_path, f"FROM debian\n{line}", rules="sub"))


def test_a_pod_without_a_build_does_not_lose_its_images_path(tmp_path):
    with pytest.raises(TaskError, match=r"uses \$PATH, whose value may come from golang"):
        read_unbuilt_image(make_task_with(tmp_path, "FROM golang\nENV PATH=/app/bin:$PATH"))


def test_a_dockerfiles_own_ignore_file_is_never_passed_over(tmp_path):
    dockerfile = "FROM a\nCOPY *.txt /app/\n"
    task = make_task_with(tmp_path / "task", dockerfile, "b*", **{"Dockerfile.dockerignore": "a*"})
    assert list_files(build_root(read_image(task), tmp_path)) == ["b.txt"]
    with pytest.raises(TaskError, match=r"rename it to \.dockerignore"):
        plan_build(dockerfile, task.build_context, (), whole=True)


def test_a_mount_hides_what_was_copied_and_takes_no_notice_of_dockerignore(tmp_path):
    compose = {"docker-compose.yaml": "services: {main: {volumes: ['./sub:/app']}}"}
    task = make_task_with(tmp_path / "task", "FROM a\nCOPY a.txt /app/", "**/d.txt", **compose)
    assert list_files(build_root(read_host_image(task, False).image, tmp_path)) == ["c.txt", "deep/d.txt"]


def test_a_rewrites_fixture_keeps_its_name(tmp_path):
    add_fixtures(make_task(tmp_path / "task"), "new", {"/app/it's $5": (b"", 0o644)})
    assert list_files(build_root(read_image(load_task(tmp_path / "task")), tmp_path)) == ["it's $5"]


@pytest.mark.parametrize(
    "dockerfile", ["FROM a\nRUN echo \\\n# why\n  copy a b\n", "# escape=`\nFROM a\nRUN echo `\n  copy a b\n"]
)
def test_a_line_that_continues_another_is_built_with_it(dockerfile):
    assert split_dockerfile(dockerfile) == (dockerfile, "")


def test_last_lines_that_are_not_read_exactly_are_built(tmp_path):
    class Builder:
        async def ensure_image(self, plan, timeout):
            return ImageInfo(tag=plan.built, workdir="/", variables=[], user="0", entrypoint=())

    dockerfile = "FROM a\nRUN true\nCOPY a.txt b.txt /app\n"
    image = asyncio.run(ImageCache(Builder(), ()).prepare_main(make_task_with(tmp_path, dockerfile)))
    assert image.base == dockerfile
    assert not image.copies


def test_a_copied_folder_keeps_its_mode(tmp_path):
    task = make_task_with(tmp_path / "task", "FROM a\nCOPY sub /app")
    (task.build_context / "sub/deep").chmod(0o700)
    assert (build_root(read_image(task), tmp_path) / "deep").stat().st_mode & 0o777 == 0o700


def test_an_exception_that_builders_read_differently_needs_a_container(tmp_path):
    with pytest.raises(TaskError, match=r"both leaves out and keeps sub/c\.txt, which needs a container"):
        read_image(make_task_with(tmp_path, "FROM a\nCOPY . /app", "**/c.txt\n!sub"))


def test_a_copy_goes_into_the_folder_that_a_simple_run_has_made(tmp_path):
    dockerfile = "FROM a\nRUN mkdir -p /app\nCOPY a.txt /app\nRUN chmod 600 /app/a.txt\nCOPY b.txt /app/"
    host_image = read_host_image(make_task_with(tmp_path / "task", dockerfile), accepts_simple_runs=True)
    assert list_files(build_root(host_image.image, tmp_path)) == ["a.txt", "b.txt"]
    assert host_image.commands == ["mkdir -p /app", "chmod 600 /app/a.txt"]
