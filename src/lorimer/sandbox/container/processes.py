"""This module holds the bash scripts that decide which processes live on in a container.

They run in the container's first process. Normally it kills every other process after each command. Three
kinds of process are spared: the services that an image's ENTRYPOINT starts, a harness in the background, and
the agent's own if the task's tests call one. The shell variable `lorimer_spared` lists the spared processes,
and `lorimer_services` those of them that were running before the agent began.
"""

from collections.abc import Sequence
from shlex import join

from lorimer.tasks.docker.image import Image
from lorimer.tasks.task import Task

# These are options of setpriv. A process cannot open the files under /proc, or read the memory, of a process
# that has a capability which it lacks. So dropping even one protects the first process from the agent.
DROP_ONE_CAPABILITY = ("--bounding-set=-setpcap",)
DROP_CAPABILITIES = ("--bounding-set=-all,+net_bind_service", "--inh-caps=-all")
# No user has this id, so root needs its capabilities to enter a folder that it owns.
_UNUSED_UID = "65533"
# This condition holds if the process $pid has any capability other than net_bind_service.
_HAS_CAPABILITIES = """{ caps=0
    while read -r key value; do [[ $key = CapPrm: ]] && caps=$value; done </proc/$pid/status
    ((0x$caps & ~0x400)); }"""

_ENTRYPOINT_READY = "/logs/.entered"
_ENTRYPOINT_LOG = "/logs/.entrypoint"
_ENTRYPOINT_POLLS = 200
_ENTRYPOINT_POLL_SECONDS = 0.05


def _build_kill_script(spared_variable: str, condition: str) -> str:
    """Return a script that kills each process which meets the condition and descends from no spared one.

    It repeats until a pass finds none, since a process may fork meanwhile.
    """
    return f"""{{ again=1; while ((again)); do again=0
for entry in /proc/[0-9]*; do pid=${{entry#/proc/}}; at=$pid; state=
  while ((at > 1)) && [[ ${spared_variable} != *" $at "* ]]; do
    stat=; read -r -d '' stat </proc/$at/stat; [[ $stat ]] || {{ again=1; break; }}
    fields=(${{stat##*) }}); state=${{state:-${{fields[0]}}}}; at=${{fields[1]}}
  done
  ((pid > 1 && at <= 1)) && [[ $state != Z ]] && {condition} && kill -9 $pid && again=1
done; done; wait; }} 2>/dev/null"""


KILL_ALL = "kill -9 -1 2>/dev/null; wait"
KILL_UNSPARED = _build_kill_script("lorimer_spared", "true")
KILL_BACKGROUND_JOB = (
    'kill -9 -- "-$lorimer_job" 2>/dev/null; lorimer_spared=${lorimer_spared/ $lorimer_job / }'
)
SPARE_RUNNING = 'lorimer_spared=" "; for entry in /proc/[0-9]*; do lorimer_spared+="${entry#/proc/} "; done'
SPARE_RUNNING_AS_SERVICES = f"{SPARE_RUNNING}; lorimer_services=$lorimer_spared"
SPARE_ONLY_SERVICES = "lorimer_spared=$lorimer_services"


def build_background_job(script: str) -> str:
    """Return a script that starts `script` in its own process group, spared until KILL_BACKGROUND_JOB."""
    # Directly inside $(...), bash would leave the job in the shell's own group.
    return (
        f"lorimer_job=$( (set -m; ({script}\n) </dev/null >/dev/null 2>&1 3>&- 4>&- & echo $!) ); "
        'lorimer_spared="${lorimer_spared:- }$lorimer_job "'
    )


def build_lockout_script(tests_uid: str) -> str:
    """Return a script that leaves the agent's processes running, but locks them out of the tests and reward.

    Empty /tests and /logs/verifier afterwards. Root's processes can write there until their owner changes.
    """
    owner = _UNUSED_UID if tests_uid == "0" else tests_uid
    kill_privileged = _build_kill_script("lorimer_services", _HAS_CAPABILITIES)
    return (
        f"{kill_privileged}; chown {_UNUSED_UID} /logs && chmod 755 /logs && "
        "{ [[ -d /logs/verifier && ! -L /logs/verifier ]] || rm -f /logs/verifier; } && "
        f"mkdir -p /logs/verifier && chown {owner} /tests /logs/verifier && chmod 700 /tests /logs/verifier"
    )


def starts_services(task: Task, image: Image) -> bool:
    """Tell whether the container has an ENTRYPOINT, or a command from a compose file, to run as it starts."""
    return bool(_choose_entrypoint(task, image) or task.compose.command)


def build_entrypoint_command(task: Task, image: Image) -> str:
    """Return the command that runs the ENTRYPOINT, and creates a file once that has done its setup.

    As in Harbor, the ENTRYPOINT is given a command that waits for ever, unless the compose file has another.
    """
    entrypoint = _choose_entrypoint(task, image)
    compose_command = task.compose.command
    if compose_command and entrypoint:
        # Many entrypoints act on the name of their command, so nothing may come between the two.
        return f": >{_ENTRYPOINT_READY}; exec {join([*entrypoint, *compose_command])}"

    command = join(compose_command or ["sleep", "infinity"])
    report_and_run = f": >{_ENTRYPOINT_READY}; exec {command}"
    return f"exec {join([*entrypoint, 'sh', '-c', report_and_run])}"


def build_entrypoint_launcher(script: str, task: Task) -> str:
    """Return a script that starts the ENTRYPOINT's `script` in the background, and fails if that ends.

    It waits until the ENTRYPOINT runs its command, but only for a while, since some never do.
    """
    # Without a healthcheck, nothing says when a server that it left in the background is listening.
    settle = "" if task.healthcheck else "sleep 1; "
    return (
        f"pid=$( ({script}\n) </dev/null >{_ENTRYPOINT_LOG} 2>&1 3>&- 4>&- & echo $!); "
        f"for ((look = 0; look < {_ENTRYPOINT_POLLS}; look++)); do "
        f"[[ -e {_ENTRYPOINT_READY} || ! -e /proc/$pid ]] && break; sleep {_ENTRYPOINT_POLL_SECONDS}; done; "
        f"{settle}[[ -e /proc/$pid ]] || {{ tail -n 3 {_ENTRYPOINT_LOG}; false; }}"
    )


def _choose_entrypoint(task: Task, image: Image) -> Sequence[str]:
    return image.entrypoint if task.compose.entrypoint is None else task.compose.entrypoint
