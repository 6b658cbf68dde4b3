"""A Harbor task folder is read as its author meant it, or is refused with the cause."""

import pytest

from lorimer.core.errors import InputError, TaskError
from lorimer.tasks.docker.image import read_image
from lorimer.tasks.editing import mark_as_benchmark
from lorimer.tasks.files.contents import hash_task
from lorimer.tasks.files.listing import find_tasks
from lorimer.tasks.harbor.reader import load_task
from support.tasks import make_task

COMPOSE = "environment/docker-compose.yaml"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"task.toml": None}, "task.toml is missing"),
        ({"task.toml": "[agent"}, "task.toml: not valid TOML"),
        ({"task.toml": "[agent]\ntimeout_sec = -1"}, "agent.timeout_sec"),
        ({"task.toml": "[verifer]\ntimeout_sec = 5"}, "no key verifer; did you mean verifier"),
        ({"task.toml": "[Agent]\ntimeout_sec = 5"}, "no key Agent; did you mean agent"),
        ({"task.toml": "[environment]\nwork_dir = '/a'"}, "did you mean workdir"),
        ({"task.toml": "[environment]\nallow_internt = false"}, "did you mean allow_internet"),
        ({"task.toml": "timeout_sec = 5"}, r"did you mean it under \[agent\] or \[verifier\]"),
        ({"task.toml": "multi_step_reward_stratgy = 'final'"}, "did you mean multi_step_reward_strategy"),
        ({"task.toml": "[limits]\nseconds = 5"}, r"no key limits; .* under \[metadata\]"),
        ({"task.toml": "[task]\nkeyword = ['git']"}, "did you mean keywords"),
        ({"task.toml": "artifacts = [{source = 'a', excludes = ['b']}]"}, "did you mean exclude"),
        ({"task.toml": "environment.healthcheck = {command = 'a', retry = 9}"}, "healthcheck.retry"),
        ({"task.toml": "verifier.collect = [{command = 'a', usr = 'b'}]"}, "did you mean user"),
        ({"task.toml": "[environment]\ninternet = false"}, "no key environment.internet"),
        ({"task.toml": "[task]\ntimeout_sec = 5"}, r"task.timeout_sec; did you mean it under \[agent\]"),
        ({"task.toml": "[task]\nsplit = 'held-out'"}, r"did you mean it under \[metadata\]"),
        ({"task.toml": "[task]\nartifacts = ['/a']"}, "did you mean it at the top"),
        ({"task.toml": "[metadata]\nSplit = 'held-out'"}, "metadata.Split is not read; did you mean split"),
        ({"task.toml": "[agent]\ntimeout_sec = true"}, "timeout_sec: it should be a number, not true"),
        ({"task.toml": "steps = [{name = 'a'}, {name = 'a'}]"}, "steps: 2 are called a"),
        (
            {"task.toml": "environment.mcp_servers = [{name = 'a', url = 'b'}, {name = 'a', url = 'c'}]"},
            "mcp_servers: 2 are called a",
        ),
        ({COMPOSE: "service: {db: {image: a}}"}, "service in its compose file"),
        ({COMPOSE: "services: {db: {image: a, healthcheck: {tests: b}}}"}, "healthcheck.tests"),
        ({COMPOSE: "services:\n  db: {image: a}\n  db: {image: b}"}, "line 3: the key db is given twice"),
        ({COMPOSE: "services: {main: {environment: ['A=${B:+c}']}}"}, r"not \$\{B:\+c\}"),
        ({COMPOSE: "services: {main: {environment: ['A=${B:-${C}}']}}"}, r"not \$\{B:-"),
        (
            {COMPOSE: "services: {main: {environment: ['A=${B:-c}']}}", "environment/.env": "B=d"},
            "B from a .env",
        ),
        ({"task.toml": "[[steps]]\nname = 'a'"}, "steps/a/instruction.md is missing"),
        ({"task.toml": "[[steps]]\nname = '../a'"}, "steps.0.name"),
        ({"task.toml": 'schema_version = "2.0"'}, "2.0 is not known"),
        ({"task.toml": "[environment.tpu]\ntype = 'v4'"}, "environment.tpu"),
        ({"task.toml": "[[environment.mcp_servers]]\nname = 'a'"}, "transport is sse needs a url"),
        ({"task.toml": "[environment]\nos = 'windows'"}, "asks for windows"),
        ({"task.toml": "[verifier]\nenvironment_mode = 'shared'\nenvironment = {}"}, 'cannot be "shared"'),
        ({"task.toml": "artifacts = ['/']\n[verifier.environment]"}, "the whole of /"),
        ({"task.toml": "[[verifier.collect]]\ncommand = 'a'\nservice = 'db'"}, "from the service db"),
        ({"task.toml": "[agent]\nallowed_hosts = ['a']"}, "needs network_mode"),
        ({"task.toml": "[agent]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['a:80']"}, "no scheme, port"),
        ({"task.toml": "[agent]\nuser = 'bob'"}, "the user bob, which needs a container"),
        ({"instruction.md": " \n"}, "instruction.md is empty"),
        ({"tests/test.sh": None, "tests/check.sh": "true"}, "tests/test.sh is missing"),
        ({"environment/Dockerfile": None}, "Dockerfile is missing"),
        ({"environment/Dockerfile": "FROM a\nRUN make"}, "uses RUN, which needs a container"),
        ({"environment/Dockerfile": "FROM a\nUSER bob"}, "uses USER"),
        ({"environment/Dockerfile": "FROM a\nFROM b"}, "several stages"),
        ({"environment/Dockerfile": "FROM a\nCOPY gone /app"}, "copies gone"),
        ({"environment/Dockerfile": "FROM a\nCOPY ../tests /app"}, "not in environment/"),
        (
            {"environment/docker-compose.yaml": "services: {db: {build: {args: ['A=${TAG}']}}}"},
            "the host's variable TAG in a build",
        ),
        ({"environment/docker-compose.yaml": "services: ["}, "cannot be read"),
        (
            {"environment/docker-compose.yaml": "services: {db: {image: a}}"},
            "the service db, which needs a container",
        ),
        (
            {"environment/docker-compose.yaml": "services: {db: {image: a, volumes: ['/etc:/a']}}"},
            "a mount of /etc, which is not in environment/, for the service db",
        ),
        (
            {"environment/docker-compose.yaml": "services: {db: {image: a, volumes: ['../tests:/a']}}"},
            "a mount of ../tests, which is not in environment/",
        ),
        (
            {"environment/docker-compose.yaml": "services: {main: {volumes: ['a:/logs/verifier']}}"},
            "a volume at /logs/verifier",
        ),
        (
            {"environment/docker-compose.yaml": "services: {db: {image: a, networks: [back]}}"},
            "a network that main cannot reach",
        ),
        ({"environment/docker-compose.yaml": "services: {main: {privileged: true}}"}, "privileged"),
        ({"environment/docker-compose.yaml": "services: {db: {build: ..}}"}, "built outside"),
        ({"environment/docker-compose.yaml": "services: {main: {depends_on: [db]}}"}, "depends on 'db'"),
    ],
)
def test_a_broken_task_is_refused_with_its_cause(tmp_path, files, cause):
    with pytest.raises(TaskError, match=cause):
        read_image(load_task(make_task(tmp_path, files)))


def test_a_link_out_of_the_task_is_refused(tmp_path):
    (tmp_path / "secret").write_text("mine")
    folder = make_task(tmp_path / "task")
    (folder / "environment" / "link").symlink_to(tmp_path / "secret")
    with pytest.raises(TaskError, match="leads out of the task"):
        load_task(folder)


@pytest.mark.parametrize("version", ["1.0", "1.1", "1.2", "1.3", "1.4"])
def test_every_schema_version_is_read(tmp_path, version):
    toml = f'schema_version = "{version}"\n[environment]\ngpus = 0\nmcp_servers = []\nstorage = "1G"'
    task = load_task(make_task(tmp_path, {"task.toml": toml}))
    assert (task.unmet_needs, task.storage_mb) == ((), 1024)


@pytest.mark.parametrize(("value", "needs"), [("false", ()), ("true", ("verifier.restart_environment",))])
def test_a_key_that_harbor_has_retired_is_no_mistake(tmp_path, value, needs):
    toml = f"[verifier]\nrestart_environment = {value}"
    assert load_task(make_task(tmp_path, {"task.toml": toml})).unmet_needs == needs


def test_mcp_servers_and_skills_are_read(tmp_path):
    toml = """
        [environment]
        skills_dir = "/skills"
        mcp_servers = [
            {name = "web", transport = "http", url = "http://web:8000/mcp", headers = {X-Team = "a"}},
            {name = "files", transport = "stdio", command = "serve", args = ["/app"]},
        ]
    """
    task = load_task(make_task(tmp_path, {"task.toml": toml}))
    web, files = task.mcp_servers
    assert (web.transport, web.url, web.headers) == (
        "streamable-http",
        "http://web:8000/mcp",
        {"X-Team": "a"},
    )
    assert (files.command, files.args) == ("serve", ("/app",))
    assert (task.skills_dir, task.unmet_needs) == ("/skills", ())


@pytest.mark.parametrize(
    ("settings", "files", "image", "context"),
    [
        ("environment_mode = 'separate'", {}, "agents", "environment"),
        ("environment_mode = 'separate'", {"tests/Dockerfile": "FROM a"}, None, "tests"),
        ("environment.docker_image = 'own'", {"tests/Dockerfile": "FROM a"}, "own", "tests"),
        ("environment.docker_image = 'own'", {"tests/test.sh": None}, "own", "null"),
    ],
)
def test_a_separate_verifiers_image_is_chosen_as_in_harbor(tmp_path, settings, files, image, context):
    toml = f"[environment]\ndocker_image = 'agents'\n[verifier]\nuser = 'judge'\n{settings}"
    task = load_task(make_task(tmp_path, {"task.toml": toml} | files))
    (verifier,) = task.verifiers
    assert (verifier.image, verifier.build_context.name) == (image, context)
    assert verifier.brings_tests == (context != "environment")
    assert (task.users, verifier.users) == (set(), {"judge"})


def test_a_compose_file_that_the_dockerfile_copies_is_a_fixture(tmp_path):
    files = {"environment/docker-compose.yml": "services: {web: {image: a, privileged: true}}"}
    assert load_task(make_task(tmp_path, files)).sidecars
    files["environment/Dockerfile"] = "FROM a\nCOPY docker-compose.yml /app/"
    assert read_image(load_task(make_task(tmp_path, files))).copies
    files["environment/Dockerfile"] = "FROM a\nCOPY Dockerfile \\\n  docker-compose.yml /app/"
    assert not load_task(make_task(tmp_path, files)).sidecars


def test_a_compose_files_values_are_read_as_compose_reads_them(tmp_path):
    text = "services: {main: {environment: {LAND: NO, PORTS: 22:22, SET: '${EMPTY:-default}'}, x-note: a}}"
    task = load_task(make_task(tmp_path, {COMPOSE: text, "task.toml": "environment.env.EMPTY = ''"}))
    assert task.env == {"LAND": "NO", "PORTS": "22:22", "SET": "default", "EMPTY": ""}
    assert not task.unmet_needs


def test_a_title_about_canaries_is_no_canary(tmp_path):
    instruction = "# Roll back the canary release\n\nDo it."
    task = load_task(make_task(tmp_path, {"instruction.md": instruction}))
    assert task.instruction == instruction
    assert not task.is_benchmark


def test_a_compose_file_may_repeat_what_harbor_sets(tmp_path):
    text = """
services:
  main:
    build: {context: "${CONTEXT_DIR}"}
    image: ${MAIN_IMAGE_NAME}
    command: [tail, -f, /dev/null]
    environment: ["PLACE=${TEST_DIR}", "URL=http://${SERVER}/a"]
    volumes: ["${HOST_VERIFIER_LOGS_PATH}:${ENV_VERIFIER_LOGS_PATH}"]
    deploy: {resources: {limits: {cpus: "${CPUS}"}}}
    network_mode: none
"""
    files = {"environment/docker-compose.yaml": text, "task.toml": "environment.env.SERVER = 'db'"}
    task = load_task(make_task(tmp_path, files))
    assert task.env == {"PLACE": "/tests", "URL": "http://db/a", "SERVER": "db"}
    assert not (task.unmet_needs)
    assert not (task.host_variables)
    assert not (task.compose.command)
    assert not (task.may_use_network)


def test_old_keys_and_canaries_are_understood(tmp_path):
    files = {
        "task.toml": 'version = "1.0"\n[environment]\nmemory = "2G"\nallow_internet = false',
        "instruction.md": "<!-- harbor-canary GUID 1234 -->\n\nDo it.\n",
    }
    task = load_task(make_task(tmp_path, files))
    assert (task.instruction, task.is_benchmark, task.memory_mb) == ("Do it.", True, 2048)


def test_tasks_are_found_at_any_depth_and_junk_is_ignored(tmp_path):
    first = make_task(tmp_path / "a")
    second = make_task(tmp_path / "set" / "b", {".DS_Store": "x"})
    make_task(tmp_path / "__MACOSX" / "a")
    make_task(tmp_path / "run" / "tasks" / "stored", {"../../run.json": "", "../../prepare/x": ""})
    assert find_tasks(tmp_path) == {"a": first, "set/b": second}
    assert hash_task(first) == hash_task(second)
    with pytest.raises(InputError, match="holds no Harbor task"):
        find_tasks(first / "tests")


def test_a_variable_has_the_value_that_was_written_also_in_a_rewrite(tmp_path):
    toml = "name = 'greet'\nenvironment.env = {PYTHON = 3.10, DEBUG = true, JOBS = 2}"
    folder = make_task(tmp_path, {"task.toml": toml})
    expected = {"PYTHON": "3.10", "DEBUG": "true", "JOBS": "2"}
    assert load_task(folder).env == expected
    mark_as_benchmark(folder)
    assert load_task(folder).env == expected
