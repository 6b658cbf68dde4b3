"""Ranks under a real torchrun: a failure in any of them is raised, and none outlives its stage."""

import fcntl
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from lorimer.core.errors import Damaged, HarnessError, InputError, LorimerError, NonRetryableError
from lorimer.core.progress import Progress
from lorimer.training.distributed.reports import RankMonitor, Report
from lorimer.training.distributed.torchrun import Torchrun, run_torchrun
from support.servers import eventually

TESTS = Path(__file__).parents[1]
SECRET = "a-key-that-must-not-be-shown"
STAGE = """
import time
from lorimer.training.distributed.torchrun import run_torchrun
with run_torchrun("support.scripted_rank", 2, {}) as torchrun:
    while True:
        for report in torchrun.read_reports(1):
            print(report.text, flush=True)
"""


class RankProcesses(Progress):
    """Each scripted rank says its rank and its process id."""

    def __init__(self):
        self.pids = {}

    def say(self, message):
        rank, pid = map(int, message.split())
        self.pids[rank] = pid


def variables_for(script):
    return {"SCRIPT": script, "SOME_API_KEY": SECRET, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(TESTS)}


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def give_up_after(seconds):
    deadline = time.monotonic() + seconds

    def check():
        assert time.monotonic() < deadline, "the ranks hang"

    return check


@contextmanager
def two_ranks(script):
    ranks = RankProcesses()
    with run_torchrun("support.scripted_rank", 2, variables_for(script)) as torchrun:
        yield RankMonitor(torchrun, ranks, print), ranks.pids, torchrun.process.pid
    assert len(ranks.pids) == 2
    assert not any(map(is_running, [*ranks.pids.values(), torchrun.process.pid]))


@pytest.mark.long
def test_ranks_listen_only_on_loopback_and_the_stage_hears_when_one_is_killed(capfd):
    with two_ranks("idle") as (monitor, pids, torchrun_pid):
        check = give_up_after(180)
        while len(pids) < 2:
            assert not monitor.poll(0.5)
            check()
        sockets = [
            one for pid in (*pids.values(), torchrun_pid) for one in psutil.Process(pid).net_connections()
        ]
        assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(LorimerError, match=r"rank 1 was killed.*train\.micro_batch_tokens"):
            monitor.wait(check)
    assert "ChildFailedError" not in capfd.readouterr().err


@pytest.mark.long
def test_a_ranks_own_error_reaches_the_stage_with_its_type_and_without_secrets(capfd):
    with two_ranks("damage") as (monitor, _, _), pytest.raises(Damaged) as raised:
        monitor.wait(give_up_after(180))
    assert str(raised.value) == "/run/state is damaged: it holds [SOME_API_KEY]"
    assert raised.value.location == "/run/state"
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.long
def test_a_crash_names_its_rank_and_prints_a_traceback_without_secrets(capfd):
    expected = r"rank 1 failed: ZeroDivisionError: \[SOME_API_KEY\]"
    with two_ranks("crash") as (monitor, _, _), pytest.raises(LorimerError, match=expected):
        monitor.wait(give_up_after(180))
    printed = capfd.readouterr().err
    assert "in follow_script" in printed and SECRET not in printed


@pytest.mark.long
def test_the_ranks_and_torchrun_exit_when_their_stage_is_killed(tmp_path):
    variables = os.environ | variables_for("idle") | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", STAGE], env=variables, stdout=subprocess.PIPE) as stage:
        try:
            pids = [int(stage.stdout.readline().split()[1]) for _ in range(2)]
            pids += [child.pid for child in psutil.Process(stage.pid).children()]
        finally:
            stage.kill()
    assert len(pids) == 3
    eventually(lambda: not any(map(is_running, pids)), 30)


def test_reports_are_read_from_a_descriptor_that_is_too_high_for_select(tmp_path):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2048), hard_limit))
    stage_end, rank_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    high_descriptor = fcntl.fcntl(stage_end, fcntl.F_DUPFD, 1024)
    with stage_end, rank_end, socket.socket(fileno=high_descriptor) as connection:
        report = Report(kind="say", text="hello")
        rank_end.send(report.model_dump_json().encode())
        running_process = SimpleNamespace(poll=lambda: None)
        assert Torchrun(running_process, connection, tmp_path / "log").read_reports(1) == [report]


def carry(error):
    return Report.model_validate_json(Report.from_error(error).model_dump_json()).rebuild_error()


@pytest.mark.parametrize(
    "error",
    [
        InputError("no"),
        NonRetryableError("no"),
        HarnessError("codex", "stopped", "its output"),
        Damaged("/run/model", "it is empty"),
        OSError(28, "No space left on device"),
        FileNotFoundError(2, "No such file", "/run/model"),
    ],
)
def test_an_error_keeps_its_type_its_message_and_its_attributes(error):
    carried = carry(error)
    assert (type(carried), str(carried), vars(carried)) == (type(error), str(error), vars(error))


def test_damage_that_caused_another_error_is_still_its_cause():
    error = LorimerError("the weights did not load")
    error.__cause__ = Damaged("/run/model", "it is empty")
    assert carry(error).__cause__.location == "/run/model"


def test_a_ranks_own_error_is_preferred_to_the_crash_that_it_causes_in_another():
    class Source:
        def __init__(self):
            self.reports = [
                Report.from_error(RuntimeError("reset"), 0),
                Report.from_error(InputError("no"), 1),
            ]

        def read_reports(self, timeout):
            return [self.reports.pop(0)]

    with pytest.raises(InputError, match=r"^no$"):
        RankMonitor(Source(), Progress(), print).poll()
