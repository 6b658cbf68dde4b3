"""An agent may replace tar, so these archives are written by hand."""

import asyncio
import io
import tarfile

import pytest

from lorimer.sandbox.artifacts import ArtifactArchive, UnusableArtifacts
from lorimer.tasks.harbor.task_file import Artifact

OUT = Artifact(source="/app/out")


def pack(*entries):
    """An entry is a file's name, a `folder/`, a `link -> target` or a `hard-link => target`."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for entry in entries:
            name, arrow, target = [*entry.split(), "", ""][:3]
            member = tarfile.TarInfo(name)
            kinds = {"->": tarfile.SYMTYPE, "=>": tarfile.LNKTYPE, "device": tarfile.CHRTYPE}
            member.type = kinds.get(arrow, tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE)
            member.linkname = target
            member.mode = 0o6777
            archive.addfile(member)
    return file.getvalue()


class FakeEnvironment:
    """A sandbox in which each command prints the next of some archives."""

    def __init__(self, archives):
        self.archives = iter(archives)

    async def execute(self, command, output):
        output.add(next(self.archives))
        return output.result(0)

    async def unpack_at_root(self, preparation, archive):
        with tarfile.open(fileobj=archive) as given:
            return {member.name: member for member in given}


def carry_artifacts(archives):
    async def carry():
        archive = ArtifactArchive(io.BytesIO(), list(archives), max_mb=1)
        sandbox = FakeEnvironment(archives.values())
        for artifact in archives:
            await archive.add(sandbox, artifact, follows_link=True)
        return await archive.put_into(sandbox)

    return asyncio.run(carry())


@pytest.mark.parametrize(
    "entry",
    [
        *("../../tests/test.sh", "/tests/test.sh", "here/below", "no-parent/file", "null device"),
        *("link -> /tests", "link -> ..", "d/link -> ../..", "link -> here/..", "d/link -> .././.."),
        *("hard => /tests/test.sh", "hard => ../../tests/test.sh", "hard => here", "d -> file"),
    ],
)
def test_an_entry_that_could_lead_out_of_its_artifact_is_left_out(entry):
    honest = ["./", "./d/", "./file", "./here -> .", "./d/up -> ../file", "./same => ./file"]
    members = carry_artifacts({OUT: pack(*honest, entry)})
    assert list(members) == [f"app/out/{name}" for name in ("d", "file", "here", "d/up", "same")]
    assert members["app/out/d"].isdir() and members["app/out/file"].mode == 0o755


@pytest.mark.parametrize("entries", [["./log/", "./log/calls"], ["./d/", "./d/calls", "./log -> d"]])
def test_the_agent_cannot_supply_a_sidecars_missing_artifact(entries):
    evidence = Artifact(source="/app/out/log/calls", service="api")
    members = carry_artifacts({OUT: pack("./", "./own", *entries), evidence: b""})
    assert "app/out/own" in members
    assert "app/out/log/calls" not in members
    assert not any(member.issym() for member in members.values())


def test_an_artifact_is_not_unpacked_through_a_link_of_another():
    inner = Artifact(source="/app/out/link/inner")
    members = carry_artifacts({OUT: pack("./", "./link -> ."), inner: pack("./", "./file")})
    assert list(members) == ["app/out/link"]


def test_what_is_no_archive_or_claims_to_be_vast_is_the_agents_failure():
    with pytest.raises(UnusableArtifacts, match="could not be read"):
        carry_artifacts({OUT: b"no archive" * 100})
    vast = tarfile.TarInfo("./out")
    vast.size = 1 << 32
    with pytest.raises(UnusableArtifacts, match="over 1 MB"):
        carry_artifacts({OUT: vast.tobuf()})
