"""Reading CSV and JSON."""

import json

from lorimer.tasks.builtin.families.base import Family, Job, derived, lines, saving
from lorimer.tasks.builtin.families.content import Content


def _csv_column(content: Content, depth: int) -> Job:
    source, target = content.file("csv"), content.file()
    rows = [content.words(3) for _ in range(5)]
    column = content.rng.randint(1, 3)
    cells = [row[column - 1] for row in rows]
    what, cut = f"column {column} of {source}", f"cut -d, -f{column} {source}"
    what, command, expected = (
        (what, cut, cells),
        (f"{what}, less its first row,", f"{cut} | tail -n +2", cells[1:]),
        (f"{what}, less its first row and sorted,", f"{cut} | tail -n +2 | sort", sorted(cells[1:])),
    )[depth]
    files = {source: lines(",".join(row) for row in rows)}
    return derived(saving(what, target), files, command, target, lines(expected))


def _csv_total(content: Content, depth: int) -> Job:
    """Only the file's header says which column is meant."""
    source, target, kinds = content.file("csv"), content.file(), content.words(2)
    label, *names = content.words(4)
    rows = [(kinds[at % 2], [content.number() for _ in names]) for at in range(5)]
    column = content.rng.randrange(len(names))
    values = [(kind, numbers[column]) for kind, numbers in rows]
    least = min(value for _, value in values)
    condition, test, chosen = (
        ("", "NR>1", values),
        (f" where {label} is {kinds[0]}", f'$1=="{kinds[0]}"', values[::2]),
        (
            f" where {label} is {kinds[0]} and {names[column]} is over {least}",
            f'$1=="{kinds[0]}" && ${column + 2}>{least}',
            [pair for pair in values[::2] if pair[1] > least],
        ),
    )[depth]
    table = [[label, *names], *([kind, *map(str, numbers)] for kind, numbers in rows)]
    job = derived(
        saving(f"the sum of the {names[column]} column of {source}{condition}", target),
        {source: lines(",".join(row) for row in table)},
        f"awk -F, '{test} {{s+=${column + 2}}} END {{print s}}' {source}",
        target,
        sum(value for _, value in chosen),
    )
    return Job(job.phrasings, [f"head -n 1 {source}", *job.solution], job.checks, target, job.files)


def _json_field(content: Content, depth: int) -> Job:
    source, target, value = content.file("json"), content.file(), content.word()
    keys = content.words(depth + 1)
    document: object = value
    for key in reversed(keys):
        document = dict(sorted({key: document, content.word(): content.number()}.items()))
    lookup = "".join(f"['{key}']" for key in keys)
    command = f"python3 -c \"import json; print(json.load(open('{source}')){lookup})\""
    phrasings = saving(f"the value of {'.'.join(keys)} in {source}, without quotes,", target)
    return derived(phrasings, {source: json.dumps(document)}, command, target, value)


FAMILIES = (
    Family("csv-column", ("csv", "filter"), _csv_column),
    Family("csv-total", ("csv", "count", "inspect"), _csv_total, look_first=True),
    Family("json-field", ("json", "filter"), _json_field),
)
