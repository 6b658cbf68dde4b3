"""These families commit to git, and fix scripts and settings."""

from lorimer.tasks.builtin.families.base import (
    Family,
    Job,
    expect_content,
    expect_output,
    expect_unchanged,
    join_lines,
)
from lorimer.tasks.builtin.families.content import ContentSampler


def _git_commit(content: ContentSampler, depth: int) -> Job:
    path = content.draw_file_name()
    other_file = content.draw_file_name()
    message, branch, tag = content.draw_words(3)
    files = content.fill_files(path, other_file)

    init = f"git init -q -b {branch}" if depth >= 1 else "git init -q"
    commands = [init, f"git add {path}", f"git commit -qm {message}"]
    checks = [
        expect_output("git log --format=%s", message),
        expect_output("git ls-tree --name-only HEAD", path),
        expect_output(f"git show HEAD:{path}", files[path]),
        *expect_unchanged(files),
    ]
    details = ""
    if depth >= 1:
        details += f" Use the branch {branch}."
        checks.append(expect_output("git branch --show-current", branch))
    if depth == 2:
        details += f" Tag the commit {tag}."
        commands.append(f"git tag {tag}")
        checks.append(expect_output("git tag --points-at HEAD", tag))

    phrasings = (
        f"Start a git repository here and commit only {path}, with the message {message}.{details}",
        f"Make this folder a git repository whose one commit, called {message}, adds only {path}.{details}",
        f"Put {path}, and no other file, under git here. The commit message is {message}.{details}",
    )
    return Job(phrasings, [" && ".join(commands)], checks, path, files)


def _repair_script(content: ContentSampler, depth: int) -> Job:
    path = content.draw_file_name("sh")
    variable, wrong_variable = content.draw_words(2)
    constant = content.draw_number()  # Only the script reveals it, so the agent must read the script.
    script = join_lines([f"{variable}=$(($1 + {constant}))", f"echo ${variable}"])

    possible_bugs = [("echo", "ecko"), (" + ", " - "), (f"${variable}", f"${wrong_variable}")]
    bugs = content.rng.sample(possible_bugs, depth + 1)
    for right, wrong in bugs:
        script = script.replace(right, wrong)
    sed_script = "; ".join(f"s/{wrong}/{right}/".replace("s/$", "s/[$]") for right, wrong in bugs)

    inputs = [content.draw_number() for _ in range(2)]
    checks = [expect_output(f"timeout 5 bash {path} {number}", number + constant) for number in inputs]
    phrasings = (
        f"{path} should print its argument plus the constant in it. Fix it.",
        f"Repair {path}: given a number, it must add its constant and print the sum.",
        f"`bash {path} N` is meant to print N plus a constant, but does not. Mend it; keep the constant.",
    )
    return Job(phrasings, [f"cat {path}", f"sed -i '{sed_script}' {path}"], checks, path, {path: script})


def _fix_setting(content: ContentSampler, depth: int) -> Job:
    path = content.draw_file_name("conf")
    settings = {key: content.draw_number() for key in content.draw_words(3 + depth)}
    corrections = {key: content.draw_number() for key in content.rng.sample(list(settings), depth + 1)}

    comments = [f"# {key} must be {value}" for key, value in corrections.items()]
    rows = [f"{key}={value}" for key, value in settings.items()]
    corrected_rows = [f"{key}={value}" for key, value in (settings | corrections).items()]
    sed_script = "; ".join(f"s/^{key}=.*/{key}={value}/" for key, value in corrections.items())

    phrasings = (
        f"Make the settings in {path} agree with its comments. Keep the comments.",
        f"The comments in {path} say what is wrong with it. Correct only those values.",
        f"Change the values in {path} as its comments ask, and nothing else.",
    )
    solution = [f"cat {path}", f"sed -i '{sed_script}' {path}"]
    checks = [expect_content(path, join_lines(comments + corrected_rows))]
    return Job(phrasings, solution, checks, path, {path: join_lines(comments + rows)})


FAMILIES = (
    Family("git-commit", ("git", "write"), _git_commit),
    Family("repair-script", ("script", "edit", "inspect"), _repair_script, look_first=True),
    Family("fix-setting", ("text", "edit", "inspect"), _fix_setting, look_first=True),
)
