"""These families read CSV and JSON files."""

import json
from dataclasses import replace

from lorimer.tasks.builtin.families.base import Family, Job, join_lines, make_output_job, phrase_saving
from lorimer.tasks.builtin.families.content import ContentSampler


def _csv_column(content: ContentSampler, depth: int) -> Job:
    source = content.draw_file_name("csv")
    target = content.draw_file_name()
    rows = [content.draw_words(3) for _ in range(5)]
    column = content.rng.randint(1, 3)

    what = f"column {column} of {source}"
    command = f"cut -d, -f{column} {source}"
    cells = [row[column - 1] for row in rows]
    if depth == 1:
        what += ", less its first row,"
        command += " | tail -n +2"
        cells = cells[1:]
    elif depth == 2:
        what += ", less its first row and sorted,"
        command += " | tail -n +2 | sort"
        cells = sorted(cells[1:])

    files = {source: join_lines(",".join(row) for row in rows)}
    return make_output_job(phrase_saving(what, target), files, command, target, join_lines(cells))


def _csv_total(content: ContentSampler, depth: int) -> Job:
    """Ask for the sum of a column by its name, so that the agent must read the header first."""
    source = content.draw_file_name("csv")
    target = content.draw_file_name()
    kinds = content.draw_words(2)
    label, *names = content.draw_words(4)
    rows = [[content.draw_number() for _ in names] for _ in range(5)]
    column = content.rng.randrange(len(names))

    # The rows alternate between the two kinds, which are in the first column.
    table = [[label, *names]]
    for index, numbers in enumerate(rows):
        table.append([kinds[index % 2], *map(str, numbers)])

    values = [numbers[column] for numbers in rows]
    awk_field = f"${column + 2}"
    if depth == 0:
        condition = ""
        awk_test = "NR>1"
        summed = values
    else:
        condition = f" where {label} is {kinds[0]}"
        awk_test = f'$1=="{kinds[0]}"'
        summed = values[::2]
    if depth == 2:
        smallest = min(values)
        condition += f" and {names[column]} is over {smallest}"
        awk_test += f" && {awk_field}>{smallest}"
        summed = [value for value in summed if value > smallest]

    job = make_output_job(
        phrase_saving(f"the sum of the {names[column]} column of {source}{condition}", target),
        {source: join_lines(",".join(row) for row in table)},
        f"awk -F, '{awk_test} {{s+={awk_field}}} END {{print s}}' {source}",
        target,
        sum(summed),
    )
    return replace(job, solution=[f"head -n 1 {source}", *job.solution])


def _json_field(content: ContentSampler, depth: int) -> Job:
    source = content.draw_file_name("json")
    target = content.draw_file_name()
    value = content.draw_word()
    keys = content.draw_words(depth + 1)

    document: object = value
    for key in reversed(keys):
        entries = {key: document, content.draw_word(): content.draw_number()}
        document = dict(sorted(entries.items()))

    lookup = "".join(f"['{key}']" for key in keys)
    command = f"python3 -c \"import json; print(json.load(open('{source}')){lookup})\""
    phrasings = phrase_saving(f"the value of {'.'.join(keys)} in {source}, without quotes,", target)
    return make_output_job(phrasings, {source: json.dumps(document)}, command, target, value)


FAMILIES = (
    Family("csv-column", ("csv", "filter"), _csv_column),
    Family("csv-total", ("csv", "count", "inspect"), _csv_total, look_first=True),
    Family("json-field", ("json", "filter"), _json_field),
)
