"""Scripts for a container's first process, about which other processes live on, and what they can reach."""

# With fewer capabilities than a process, another cannot open its files under /proc or read its memory.
ONE_FEWER = ("--bounding-set=-setpcap",)
POWERLESS = ("--bounding-set=-all,+net_bind_service", "--inh-caps=-all")
# Nobody's, so that root needs its capabilities to enter.
_KEEPER = "65533"

SPARE = 'lorimer_spared=" "; for entry in /proc/[0-9]*; do lorimer_spared+="${entry#/proc/} "; done'
SPARE_FOR_GOOD = f"{SPARE}; lorimer_services=$lorimer_spared"
SPARE_ONLY_SERVICES = "lorimer_spared=$lorimer_services"

_HAS_POWERS = """{ caps=0
    while read -r key value; do [[ $key = CapPrm: ]] && caps=$value; done </proc/$pid/status
    ((0x$caps & ~0x400)); }"""


def _sweep(spared: str, condition: str) -> str:
    """Kills each process that does not descend from a spared one, until a pass finds none."""
    return f"""{{ again=1; while ((again)); do again=0
for entry in /proc/[0-9]*; do pid=${{entry#/proc/}}; at=$pid; state=
  while ((at > 1)) && [[ ${spared} != *" $at "* ]]; do
    stat=; read -r -d '' stat </proc/$at/stat; [[ $stat ]] || {{ again=1; break; }}
    fields=(${{stat##*) }}); state=${{state:-${{fields[0]}}}}; at=${{fields[1]}}
  done
  ((pid > 1 && at <= 1)) && [[ $state != Z ]] && {condition} && kill -9 $pid && again=1
done; done; wait; }} 2>/dev/null"""


SWEEP = _sweep("lorimer_spared", "true")
STOP_SPARED = 'kill -9 -- "-$lorimer_guest" 2>/dev/null; lorimer_spared=${lorimer_spared/ $lorimer_guest / }'


def start_spared(script: str) -> str:
    """Start a script in a process group of its own, which SWEEP spares until STOP_SPARED."""
    # Directly inside $(...), bash would leave the job in the shell's own group.
    return (
        f"lorimer_guest=$( (set -m; ({script}\n) </dev/null >/dev/null 2>&1 3>&- 4>&- & echo $!) ); "
        'lorimer_spared="${lorimer_spared:- }$lorimer_guest "'
    )


def shut_out(tests_uid: str) -> str:
    """Leaves the agent's processes running, but with no way to the tests or the reward.

    Empty both folders afterwards. Until each is another user's, a process of root's can still write there.
    """
    owner = _KEEPER if tests_uid == "0" else tests_uid
    return (
        f"{_sweep('lorimer_services', _HAS_POWERS)}; chown {_KEEPER} /logs && chmod 755 /logs && "
        "{ [[ -d /logs/verifier && ! -L /logs/verifier ]] || rm -f /logs/verifier; } && "
        f"mkdir -p /logs/verifier && chown {owner} /tests /logs/verifier && chmod 700 /tests /logs/verifier"
    )
