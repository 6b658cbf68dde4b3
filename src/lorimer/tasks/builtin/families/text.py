"""Working on lines of text."""

from lorimer.tasks.builtin.families.base import Family, Job, derived, holds, lines, saving
from lorimer.tasks.builtin.families.content import Content


def _filter(content: Content, depth: int) -> Job:
    source, target, needle = content.file(), content.file(), content.word()
    matching = [f"{needle} {content.number()}" for _ in range(2)]
    others = [f"{word} {content.number()}" for word in content.words(6) if needle not in word]
    if depth == 2:
        matching.append(f"{needle.upper()} {content.number()}")
    rows = content.shuffled(matching + others)
    condition, flag, wanted = (
        (f"contain {needle}", "", matching),
        (f"lack {needle}", "-v ", others),
        (f"lack {needle} in any letter case", "-vi ", others),
    )[depth]
    expected = lines(row for row in rows if row in wanted)
    phrasings = saving(f"the lines of {source} that {condition}", target)
    return derived(phrasings, {source: lines(rows)}, f"grep {flag}{needle} {source}", target, expected)


def _sort(content: Content, depth: int) -> Job:
    source, target = content.file(), content.file()
    ordered = sorted(content.words(5))
    rows = [*ordered[2:], *ordered[:2], *(ordered[1:3] if depth == 2 else [])]
    manner, flag = (("", ""), (" in reverse", "-r "), (" in reverse without repeats", "-ru "))[depth]
    phrasings = (
        f"Sort {source}{manner} into {target}.",
        f"Sort the lines of {source}{manner} and save them to {target}.",
        f"Write {source}, sorted{manner}, to {target}.",
    )
    expected = lines(ordered[::-1] if depth else ordered)
    return derived(phrasings, {source: lines(rows)}, f"sort {flag}{source}", target, expected)


def _count(content: Content, depth: int) -> Job:
    source, target = content.file(), content.file()
    distinct = [" ".join(content.words(2)) for _ in range(content.rng.randint(4, 9))]
    rows = content.shuffled(distinct + distinct[:3])
    unit, command, expected = (
        ("lines", f"wc -l < {source}", len(rows)),
        ("words", f"wc -w < {source}", 2 * len(rows)),
        ("distinct lines", f"sort -u {source} | wc -l", len(distinct)),
    )[depth]
    phrasings = saving(f"only the number of {unit} in {source}", target)
    return derived(phrasings, {source: lines(rows)}, command, target, expected)


def _replace(content: Content, depth: int) -> Job:
    path, old, new = content.file(), content.word(), content.word()
    rows = [f"{old} {content.number()}", str(content.number())]
    rows += [f"{old} {content.number()} {old}", f"{old}{content.number()}"][:depth]
    expected = lines(" ".join(new if word == old else word for word in row.split()) for row in rows)
    what = (old, f"every {old}", f"every whole word {old}")[depth]
    script = (f"s/{old}/{new}/", f"s/{old}/{new}/g", f"s/\\b{old}\\b/{new}/g")[depth]
    phrasings = (
        f"Replace {what} with {new} in {path}.",
        f"In {path}, change {what} to {new}.",
        f"Edit {path} so that {what} becomes {new}.",
    )
    return Job(phrasings, [f"sed -i '{script}' {path}"], [holds(path, expected)], path, {path: lines(rows)})


def _log_errors(content: Content, depth: int) -> Job:
    source, target, services = content.file("log"), content.file(), content.words(3)
    levels = content.shuffled(["ERROR"] * content.rng.randint(2, 5) + ["INFO"] * 4 + ["WARN"] * 2)
    entries = [(level, content.rng.choice(services), content.number()) for level in levels]
    rows = [f"{level} {service} took {time} ms" for level, service, time in entries]
    errors = [entry for entry in entries if entry[0] == "ERROR"]
    what, command, expected = (
        (f"the ERROR lines of {source}", f"grep ERROR {source}", lines(r for r in rows if "ERROR" in r)),
        (f"only the number of ERROR lines in {source}", f"grep -c ERROR {source}", len(errors)),
        (
            f"the sorted, distinct second words of the ERROR lines of {source}",
            f"grep ERROR {source} | cut -d' ' -f2 | sort -u",
            lines(sorted({service for _, service, _ in errors})),
        ),
    )[depth]
    return derived(saving(what, target), {source: lines(rows)}, command, target, expected)


FAMILIES = (
    Family("filter-lines", ("text", "filter"), _filter),
    Family("sort-lines", ("text", "sort"), _sort),
    Family("count-text", ("text", "count"), _count),
    Family("replace-word", ("text", "edit"), _replace),
    Family("log-errors", ("logs", "filter"), _log_errors),
)
