"""Making, copying, moving and deleting files."""

from lorimer.tasks.builtin.families.base import Family, Job, absent, holds, intact, lines
from lorimer.tasks.builtin.families.content import Content


def _create(content: Content, depth: int) -> Job:
    path, words = content.file(), content.words(1 if depth == 0 else 2)
    text = " ".join(words)
    what, command = f"the word{'s' * depth} {text}", f"echo {text} > {path}"
    if depth == 2:
        folder = content.word()
        path, text = f"{folder}/{path}", lines(words)
        what = f"the two lines {words[0]} and {words[1]}"
        command = f"mkdir {folder} && printf '%s\\n' {' '.join(words)} > {path}"
    phrasings = (f"Create {path} containing {what}.", f"Write {what} to {path}.", f"Put {what} in {path}.")
    return Job(phrasings, [command], [holds(path, text)], path)


def _transfer(content: Content, depth: int, program: str, verbs: tuple[str, str]) -> Job:
    source, bystander, folder = content.file(), content.file("md"), content.word()
    files = content.filled(source, bystander)
    if depth == 0:
        targets = {source: content.file()}
        what, where, command = source, targets[source], f"{program} {source} {targets[source]}"
    elif depth == 1:
        files |= content.filled(f"{folder}/{content.file()}")
        targets = {source: f"{folder}/{source}"}
        what, where, command = source, f"the folder {folder}", f"{program} {source} {folder}"
    else:
        files |= content.filled(content.file(), f"{folder}/{content.file()}")
        targets = {name: f"{folder}/{name}" for name in files if name.endswith(".txt") and "/" not in name}
        what, where, command = "every .txt file here", f"the folder {folder}", f"{program} *.txt {folder}"
    gone = list(targets) if program == "mv" else []
    checks = [holds(target, files[name]) for name, target in targets.items()]
    checks += [*map(absent, gone), absent(f"{folder}/{bystander}"), *intact(files, *gone)]
    verb, other = verbs if depth == 0 else (verbs[0], verbs[0])
    phrasings = (
        f"{verb.capitalize()} {what} to {where}.",
        f"Please {other} {what} to {where}.",
        f"Take {what} and {verb} it to {where}.",
    )
    return Job(phrasings, [command], checks, targets[source], files)


def _copy(content: Content, depth: int) -> Job:
    return _transfer(content, depth, "cp", ("copy", "duplicate"))


def _move(content: Content, depth: int) -> Job:
    return _transfer(content, depth, "mv", ("move", "rename"))


def _delete(content: Content, depth: int) -> Job:
    doomed = [content.file("log" if depth == 2 else "txt") for _ in range(depth + 1)]
    kept = content.file()
    files = content.filled(*doomed, kept)
    what, targets = ("every .log file", "*.log") if depth == 2 else (" and ".join(doomed), " ".join(doomed))
    phrasings = (f"Delete {what}.", f"Please remove {what}.", f"Get rid of {what}, and nothing else.")
    return Job(phrasings, [f"rm {targets}"], [*map(absent, doomed), *intact(files, *doomed)], kept, files)


def _follow_note(content: Content, depth: int) -> Job:
    note, target, kept, other = (content.file() for _ in range(4))
    files = content.filled(target, kept, content.file())
    if depth == 0:
        order, command, checks = f"Delete {target}", f"rm {target}", [absent(target)]
    elif depth == 1:
        order, command, checks = f"Delete {target} and {other}", f"rm {target} {other}", [absent(target)]
        checks.append(absent(other))
    else:
        order, command = f"Rename {target} to {other}", f"mv {target} {other}"
        checks = [absent(target), holds(other, files[target])]
    checks += intact(files, target)
    files |= {note: order} | (content.filled(other) if depth == 1 else {})
    phrasings = (
        f"Read {note} and do what it says.",
        f"Follow the instruction in {note}.",
        f"Your orders are in {note}. Carry them out.",
    )
    return Job(phrasings, [f"cat {note}", command], checks, kept, files)


FAMILIES = (
    Family("create-file", ("files", "write"), _create),
    Family("copy-file", ("files", "copy"), _copy),
    Family("move-file", ("files", "move"), _move),
    Family("delete-file", ("files", "delete"), _delete),
    Family("follow-note", ("files", "inspect"), _follow_note, look_first=True),
)
