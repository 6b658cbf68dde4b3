"""How a harness reaches its pods. With IMAGE_VOLUMES=1, the test cluster's node can mount an image."""

import asyncio

import pytest

from lorimer.cluster.settings import ClusterConfig
from lorimer.harness.names import load_recipes
from lorimer.sandbox.pods.harness_volume import CLAIM
from lorimer.sandbox.pods.sandboxes import PodSandboxes
from lorimer.sandbox.protocol import HARNESS_HOME, PROGRAMS_MOUNT
from lorimer.sandbox.settings import SandboxConfig
from lorimer.tasks.harbor.reader import load_task
from support.harnesses import PRIVATE_RECIPE
from support.kube import ROOT, cluster_folder, open_folder
from support.tasks import make_task

RUN_AND_WRITE = f"LICENCE=fig {PROGRAMS_MOUNT}/agent -c 'print(6 * 7)'; touch {PROGRAMS_MOUNT}/new"


@pytest.fixture
def private(tmp_path):
    (tmp_path / "mine.toml").write_text(PRIVATE_RECIPE)
    return load_recipes([str(tmp_path / "mine.toml")])["mine.toml"]


@pytest.fixture
def run_in_pod(site, namespace, tmp_path):
    """Each call is a new stage. It returns the command's output, the pod's spec and the stage's warnings."""
    task = load_task(make_task(tmp_path / "task"))

    async def run(recipe, command, **settings):
        warnings = []
        cluster = ClusterConfig(sandbox_cpus=0.01, **settings)
        pods = PodSandboxes(site, {"test": "yes"}, SandboxConfig(), cluster, warn=warnings.append)
        async with pods.running(), pods.open(task, recipe) as sandbox:
            (pod,) = [one for one in namespace.ours("sandbox") if "deletionTimestamp" not in one["metadata"]]
            return (await sandbox.run(command, 60)).output, pod["spec"], warnings

    return lambda *arguments, **settings: asyncio.run(run(*arguments, **settings))


@pytest.fixture
def claim_folder(namespace):
    folder = open_folder(f"{namespace.name}-harnesses")
    spec = {
        "accessModes": ["ReadWriteMany"],
        "capacity": {"storage": "20Gi"},
        "hostPath": {"path": str(folder)},
        "claimRef": {"namespace": namespace.name, "name": CLAIM},
    }
    namespace.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": folder.name}, "spec": spec}
    )
    namespace("apply", "-f", ROOT / "manifests/harness-claim")
    namespace("wait", f"pvc/{CLAIM}", "--for=jsonpath={.status.phase}=Bound")
    return folder


def requested_disk(spec):
    return spec["containers"][0]["resources"]["requests"]["ephemeral-storage"]


def test_a_pod_that_must_copy_its_harness_requests_the_disk_and_says_why(run_in_pod, private):
    output, spec, (warning,) = run_in_pod(private, RUN_AND_WRITE)
    assert output.startswith("42\n") and "Read-only file system" in output
    assert requested_disk(spec) == "1Gi"
    has_image_volumes = (cluster_folder() / "containerd").exists()
    assert ("ignores subPath" if has_image_volumes else "the API server") in warning
    assert f"there is no {CLAIM}" in warning


def test_a_claim_is_filled_once_and_no_agent_can_change_it(run_in_pod, private, claim_folder):
    files = []
    for _ in range(2):
        output, spec, warnings = run_in_pod(private, RUN_AND_WRITE, image_volumes=False)
        assert output.startswith("42\n") and "Read-only file system" in output
        assert (spec.get("initContainers"), requested_disk(spec), warnings) == (None, "0", [])
        files.append({path: path.stat().st_ctime_ns for path in claim_folder.rglob("*")})
    assert files[0] == files[1] and len(files[0]) == 2  # one folder, with the one program


def test_a_claim_that_cannot_be_filled_does_not_stop_the_run(run_in_pod, private, claim_folder):
    claim_folder.chmod(0o555)
    output, spec, (warning,) = run_in_pod(private, RUN_AND_WRITE, image_volumes=False)
    assert output.startswith("42\n") and requested_disk(spec) == "1Gi"
    assert "was not filled" in warning and "Permission denied" in warning


@pytest.mark.long
def test_claude_code_runs_from_its_mounted_image(run_in_pod):
    if not (cluster_folder() / "containerd").exists():
        pytest.skip("it needs a cluster that was started with IMAGE_VOLUMES=1")
    command = (
        f"HOME={HARNESS_HOME} PATH={PROGRAMS_MOUNT}/bin:$PATH claude --version; "
        f"touch {HARNESS_HOME}/new && echo its home is writable; touch {PROGRAMS_MOUNT}/new"
    )
    output, spec, warnings = run_in_pod(load_recipes(["claude-code"])["claude-code"], command)
    assert "Claude Code" in output and "home is writable" in output and "Read-only file system" in output
    assert (spec.get("initContainers"), requested_disk(spec), warnings) == (None, "0", [])
    assert any("image" in volume for volume in spec["volumes"])
