"""This module finds, starts and stops the programs behind a screen."""

from __future__ import annotations

import fcntl
import os

from .actions import ScreenError

_SIGKILL = 9
_FIRST_SPARE_DESCRIPTOR = 10
_KEPT_OUTPUT_CHARACTERS = 300
LIBERATION_FOLDERS = [
    f"/usr/share/fonts/{name}" for name in ("truetype/liberation", "liberation", "liberation-sans")
]
_FONTS_BY_FAMILY = {
    "Liberation Mono": ("monospace", "Courier", "Courier New"),
    "Liberation Serif": ("serif", "Times", "Times New Roman"),
    "Liberation Sans": ("sans", "sans-serif", "system-ui", "Arial", "Helvetica"),
}


def find_program(names: tuple[str, ...], package: str) -> str:
    """Return the path of the first of these programs that is installed, or raise ScreenError."""
    for name in names:
        for folder in os.get_exec_path():
            path = os.path.join(folder, name)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                return path
    raise ScreenError(f"the screen needs {names[0]}; install the package {package}")


class Programs:
    """Programs holds the processes of one screen, and a temporary folder for their files and output."""

    def __init__(self) -> None:
        self.folder = f"/tmp/.screen-{os.urandom(8).hex()}"
        os.mkdir(self.folder, 0o700)
        self.env = dict(os.environ)
        self._output = f"{self.folder}/output"
        self._pids: list[int] = []
        self._choose_fonts()

    def start(self, arguments: list[str], descriptors: tuple[int, ...] = ()) -> None:
        """Start a program. It gets `descriptors` as its numbers 3, 4 and so on, and they are closed here."""
        # A descriptor could otherwise be overwritten by another before its own turn.
        spares = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_SPARE_DESCRIPTOR) for fd in descriptors]
        file_actions = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, self._output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
            (os.POSIX_SPAWN_DUP2, 1, 2),
            *((os.POSIX_SPAWN_DUP2, spare, number) for number, spare in enumerate(spares, 3)),
        ]
        try:
            pid = os.posix_spawn(arguments[0], arguments, self.env, file_actions=file_actions, setpgroup=0)
            self._pids.append(pid)
        finally:
            for descriptor in (*descriptors, *spares):
                os.close(descriptor)

    def start_command(self, command: str) -> None:
        self.start(["/bin/bash", "-c", command])

    def explain(self, problem: str) -> ScreenError:
        """Return an error with the last that the programs printed."""
        with open(self._output, encoding="utf-8", errors="replace") as file:
            output = file.read().strip()[-_KEPT_OUTPUT_CHARACTERS:]
        return ScreenError(f"{problem}; the last output was: {output}" if output else problem)

    def stop(self) -> None:
        """Stop the programs and their children. Their folder goes when the sandbox does."""
        while self._pids:
            pid = self._pids.pop()
            os.killpg(pid, _SIGKILL)
            os.waitpid(pid, 0)

    def _choose_fonts(self) -> None:
        """Use only the Liberation fonts if they are there, so that a page looks the same in every sandbox."""
        folders = list(filter(os.path.isdir, LIBERATION_FOLDERS))
        if "FONTCONFIG_FILE" in self.env or (not folders and os.path.exists("/etc/fonts/fonts.conf")):
            return

        elements = [f"<dir>{folder}</dir>" for folder in folders or ["/usr/share/fonts"]]
        elements.append(f"<cachedir>/var/cache/fontconfig</cachedir><cachedir>{self.folder}</cachedir>")
        for font, families in _FONTS_BY_FAMILY.items():
            preference = f"<prefer><family>{font}</family></prefer>"
            elements += [
                f'<alias binding="same"><family>{name}</family>{preference}</alias>' for name in families
            ]
        self.env["FONTCONFIG_FILE"] = f"{self.folder}/fonts.conf"
        with open(self.env["FONTCONFIG_FILE"], "w", encoding="utf-8") as file:
            file.write(f"<fontconfig>{''.join(elements)}</fontconfig>")
