"""These families create, copy, move and delete files."""

from lorimer.tasks.builtin.families.base import (
    Family,
    Job,
    expect_absent,
    expect_content,
    expect_unchanged,
    join_lines,
)
from lorimer.tasks.builtin.families.content import ContentSampler


def _create(content: ContentSampler, depth: int) -> Job:
    path = content.draw_file_name()
    words = content.draw_words(1 if depth == 0 else 2)
    if depth < 2:
        text = " ".join(words)
        what = f"the word {text}" if depth == 0 else f"the words {text}"
        command = f"echo {text} > {path}"
    else:
        folder = content.draw_word()
        path = f"{folder}/{path}"
        text = join_lines(words)
        what = f"the two lines {words[0]} and {words[1]}"
        command = f"mkdir {folder} && printf '%s\\n' {' '.join(words)} > {path}"

    phrasings = (f"Create {path} containing {what}.", f"Write {what} to {path}.", f"Put {what} in {path}.")
    return Job(phrasings, [command], [expect_content(path, text)], path)


def _transfer(content: ContentSampler, depth: int, program: str, verb: str, renaming_verb: str) -> Job:
    """Return a job that copies or moves files. `renaming_verb` only suits giving one file a new name."""
    source = content.draw_file_name()
    other_file = content.draw_file_name("md")
    folder = content.draw_word()
    files = content.fill_files(source, other_file)

    what = source
    where = f"the folder {folder}"
    if depth == 0:
        where = content.draw_file_name()
        targets = {source: where}
        command = f"{program} {source} {where}"
    elif depth == 1:
        files |= content.fill_files(f"{folder}/{content.draw_file_name()}")
        targets = {source: f"{folder}/{source}"}
        command = f"{program} {source} {folder}"
    else:
        files |= content.fill_files(content.draw_file_name(), f"{folder}/{content.draw_file_name()}")
        targets = {name: f"{folder}/{name}" for name in files if name.endswith(".txt") and "/" not in name}
        what = "every .txt file here"
        command = f"{program} *.txt {folder}"

    moved = list(targets) if program == "mv" else []
    checks = [
        *(expect_content(target, files[name]) for name, target in targets.items()),
        *map(expect_absent, moved),
        expect_absent(f"{folder}/{other_file}"),
        *expect_unchanged(files, *moved),
    ]
    phrasings = (
        f"{verb.capitalize()} {what} to {where}.",
        f"Please {renaming_verb if depth == 0 else verb} {what} to {where}.",
        f"Take {what} and {verb} it to {where}.",
    )
    return Job(phrasings, [command], checks, targets[source], files)


def _copy(content: ContentSampler, depth: int) -> Job:
    return _transfer(content, depth, "cp", verb="copy", renaming_verb="duplicate")


def _move(content: ContentSampler, depth: int) -> Job:
    return _transfer(content, depth, "mv", verb="move", renaming_verb="rename")


def _delete(content: ContentSampler, depth: int) -> Job:
    extension = "log" if depth == 2 else "txt"
    deleted = [content.draw_file_name(extension) for _ in range(depth + 1)]
    kept = content.draw_file_name()
    files = content.fill_files(*deleted, kept)

    if depth == 2:
        what = "every .log file"
        command = "rm *.log"
    else:
        what = " and ".join(deleted)
        command = f"rm {' '.join(deleted)}"

    phrasings = (f"Delete {what}.", f"Please remove {what}.", f"Get rid of {what}, and nothing else.")
    checks = [*map(expect_absent, deleted), *expect_unchanged(files, *deleted)]
    return Job(phrasings, [command], checks, kept, files)


def _follow_note(content: ContentSampler, depth: int) -> Job:
    note, target, kept, other = (content.draw_file_name() for _ in range(4))
    files = content.fill_files(target, kept, content.draw_file_name())

    checks = [expect_absent(target)]
    if depth == 0:
        request = f"Delete {target}"
        command = f"rm {target}"
    elif depth == 1:
        request = f"Delete {target} and {other}"
        command = f"rm {target} {other}"
        checks.append(expect_absent(other))
    else:
        request = f"Rename {target} to {other}"
        command = f"mv {target} {other}"
        checks.append(expect_content(other, files[target]))
    checks += expect_unchanged(files, target)

    files[note] = request
    if depth == 1:
        files |= content.fill_files(other)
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
