"""These families filter, sort, count and edit lines of text."""

from lorimer.tasks.builtin.families.base import (
    Family,
    Job,
    expect_content,
    join_lines,
    make_output_job,
    phrase_saving,
)
from lorimer.tasks.builtin.families.content import ContentSampler


def _filter(content: ContentSampler, depth: int) -> Job:
    source = content.draw_file_name()
    target = content.draw_file_name()
    needle = content.draw_word()
    matching = [f"{needle} {content.draw_number()}" for _ in range(2)]
    others = [f"{word} {content.draw_number()}" for word in content.draw_words(6) if needle not in word]
    if depth == 2:
        matching.append(f"{needle.upper()} {content.draw_number()}")
    rows = content.shuffle(matching + others)

    by_depth = (
        (f"contain {needle}", "grep", matching),
        (f"lack {needle}", "grep -v", others),
        (f"lack {needle} in any letter case", "grep -vi", others),
    )
    condition, grep, selected = by_depth[depth]
    expected = join_lines(row for row in rows if row in selected)
    phrasings = phrase_saving(f"the lines of {source} that {condition}", target)
    return make_output_job(
        phrasings, {source: join_lines(rows)}, f"{grep} {needle} {source}", target, expected
    )


def _sort(content: ContentSampler, depth: int) -> Job:
    source = content.draw_file_name()
    target = content.draw_file_name()
    ordered = sorted(content.draw_words(5))
    rows = ordered[2:] + ordered[:2]
    if depth == 2:
        rows += ordered[1:3]

    by_depth = (("", "sort"), (" in reverse", "sort -r"), (" in reverse without repeats", "sort -ru"))
    manner, sort = by_depth[depth]
    phrasings = (
        f"Sort {source}{manner} into {target}.",
        f"Sort the lines of {source}{manner} and save them to {target}.",
        f"Write {source}, sorted{manner}, to {target}.",
    )
    expected = join_lines(ordered[::-1] if depth else ordered)
    return make_output_job(phrasings, {source: join_lines(rows)}, f"{sort} {source}", target, expected)


def _count(content: ContentSampler, depth: int) -> Job:
    source = content.draw_file_name()
    target = content.draw_file_name()
    distinct = [" ".join(content.draw_words(2)) for _ in range(content.rng.randint(4, 9))]
    rows = content.shuffle(distinct + distinct[:3])

    by_depth = (
        ("lines", f"wc -l < {source}", len(rows)),
        ("words", f"wc -w < {source}", 2 * len(rows)),
        ("distinct lines", f"sort -u {source} | wc -l", len(distinct)),
    )
    unit, command, expected = by_depth[depth]
    phrasings = phrase_saving(f"only the number of {unit} in {source}", target)
    return make_output_job(phrasings, {source: join_lines(rows)}, command, target, expected)


def _replace(content: ContentSampler, depth: int) -> Job:
    path = content.draw_file_name()
    old, new = content.draw_words(2)
    rows = [f"{old} {content.draw_number()}", str(content.draw_number())]
    # The first of these has the word twice, and the second has it inside a longer word.
    harder_rows = [f"{old} {content.draw_number()} {old}", f"{old}{content.draw_number()}"]
    rows += harder_rows[:depth]
    expected = join_lines(" ".join(new if word == old else word for word in row.split()) for row in rows)

    by_depth = (
        (old, f"s/{old}/{new}/"),
        (f"every {old}", f"s/{old}/{new}/g"),
        (f"every whole word {old}", f"s/\\b{old}\\b/{new}/g"),
    )
    what, sed_script = by_depth[depth]
    phrasings = (
        f"Replace {what} with {new} in {path}.",
        f"In {path}, change {what} to {new}.",
        f"Edit {path} so that {what} becomes {new}.",
    )
    solution = [f"sed -i '{sed_script}' {path}"]
    return Job(phrasings, solution, [expect_content(path, expected)], path, {path: join_lines(rows)})


def _log_errors(content: ContentSampler, depth: int) -> Job:
    source = content.draw_file_name("log")
    target = content.draw_file_name()
    services = content.draw_words(3)
    levels = content.shuffle(["ERROR"] * content.rng.randint(2, 5) + ["INFO"] * 4 + ["WARN"] * 2)
    rows = [f"{level} {content.rng.choice(services)} took {content.draw_number()} ms" for level in levels]
    errors = [row for row in rows if row.startswith("ERROR")]

    by_depth = (
        (f"the ERROR lines of {source}", f"grep ERROR {source}", join_lines(errors)),
        (f"only the number of ERROR lines in {source}", f"grep -c ERROR {source}", len(errors)),
        (
            f"the sorted, distinct second words of the ERROR lines of {source}",
            f"grep ERROR {source} | cut -d' ' -f2 | sort -u",
            join_lines(sorted({row.split()[1] for row in errors})),
        ),
    )
    what, command, expected = by_depth[depth]
    return make_output_job(phrase_saving(what, target), {source: join_lines(rows)}, command, target, expected)


FAMILIES = (
    Family("filter-lines", ("text", "filter"), _filter),
    Family("sort-lines", ("text", "sort"), _sort),
    Family("count-text", ("text", "count"), _count),
    Family("replace-word", ("text", "edit"), _replace),
    Family("log-errors", ("logs", "filter"), _log_errors),
)
