from pathlib import Path

PASS_IF = "#!/bin/bash\nif {}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"


def make_task(folder: Path, files=None) -> Path:
    """A small task as a user would write it. `files` adds or replaces files; None removes one."""
    texts = {
        "task.toml": 'schema_version = "1.4"\n',
        "instruction.md": "Create the file done.\n",
        "environment/Dockerfile": "FROM debian:bookworm\nWORKDIR /app\n",
        "solution/solve.sh": "#!/bin/bash\ntouch done\n",
        "tests/test.sh": PASS_IF.format("[ -f /app/done ]"),
    } | (files or {})
    for name, text in texts.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def steps_task(settings="", first="", **changes):
    """Step `one` wants the file a. Step `two` is given `name`, and wants it copied to b."""
    toml = (
        f'{settings}\n[[steps]]\nname = "one"\n{first}\n[[steps]]\nname = "two"\nverifier.env.WORD = "PLUM"\n'
    )
    return {
        **dict.fromkeys(("instruction.md", "solution/solve.sh")),
        "task.toml": toml + 'healthcheck = { command = "test -f ready", retries = 1 }\n',
        "tests/test.sh": PASS_IF.format("[ -f a ]"),
        "steps/one/instruction.md": "Create a.",
        "steps/one/solution/solve.sh": "#!/bin/bash\ntouch a\n",
        "steps/two/instruction.md": "Copy name to b.",
        "steps/two/workdir/name": "plum",
        "steps/two/workdir/setup.sh": "[ ! -e /tests/test.sh ] && sed -i 's/.*/\\U&/' name && touch ready\n",
        "steps/two/solution/solve.sh": "#!/bin/bash\ncp name b\n",
        "steps/two/tests/test.sh": PASS_IF.format('grep -qx "$WORD" b'),
    } | changes


_FETCH = (
    "python3 -c \"import urllib.request as u; print(u.urlopen('http://{}/word').read().decode().strip())\""
)
_ENTER = '#!/bin/bash\necho $OWN > /srv/word; python3 -m http.server -d /srv 8001 &\nexec "$@"\n'
# The agent fetches one word from a sidecar, and one from a server that the ENTRYPOINT starts.
SERVED_TASK = {
    "task.toml": '[agent]\nuser = "me"\n[environment]\nenv.OWN = "fig"\n'
    f"healthcheck.command = '''{_FETCH.format('localhost:8001')}'''\n",
    "instruction.md": "Put both words in words.txt.",
    "environment/Dockerfile": "FROM debian:bookworm\nRUN useradd -m me\nWORKDIR /home/me\n"
    'COPY enter /\nENTRYPOINT ["bash", "/enter"]\n',
    "environment/enter": _ENTER,
    "environment/api/Dockerfile": 'FROM debian:bookworm\nCMD ["false"]\n',
    "environment/docker-compose.yaml": f"""
services:
  main: {{depends_on: {{api: {{condition: service_healthy}}}}}}
  api:
    build: ./api
    environment: [WORD=plum]
    working_dir: /srv
    command: [sh, -c, "sleep 1; echo $$WORD > word; exec python3 -m http.server 8000"]
    healthcheck:
      test: >-
        {_FETCH.format("localhost:8000")}
""",
    "solution/solve.sh": f"#!/bin/bash\n({_FETCH.format('api:8000')}; "
    f"{_FETCH.format('localhost:8001')}; whoami) > words.txt\n"
    "setsid sleep 987 > /dev/null 2>&1 &\n",
    "tests/test.sh": PASS_IF.format(
        '[ "$(echo $(cat words.txt) $(whoami))" = "plum fig me root" ] && '
        '! grep -aq "^sleep.987" /proc/*/cmdline'
    ),
}
