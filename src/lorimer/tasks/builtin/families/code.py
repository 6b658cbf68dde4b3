"""Git, and mending scripts and settings."""

from lorimer.tasks.builtin.families.base import Family, Job, holds, intact, lines, prints
from lorimer.tasks.builtin.families.content import Content


def _git_commit(content: Content, depth: int) -> Job:
    path, bystander, message, branch, tag = content.file(), content.file(), *content.words(3)
    files = content.filled(path, bystander)
    steps = [f"git init -q{f' -b {branch}' if depth else ''}", f"git add {path}", f"git commit -qm {message}"]
    checks = [prints("git log --format=%s", message), prints("git ls-tree --name-only HEAD", path)]
    checks += [prints(f"git show HEAD:{path}", files[path]), *intact(files)]
    details = ""
    if depth >= 1:
        details += f" Use the branch {branch}."
        checks.append(prints("git branch --show-current", branch))
    if depth == 2:
        details += f" Tag the commit {tag}."
        steps.append(f"git tag {tag}")
        checks.append(prints("git tag --points-at HEAD", tag))
    phrasings = (
        f"Start a git repository here and commit only {path}, with the message {message}.{details}",
        f"Make this folder a git repository whose one commit, called {message}, adds only {path}.{details}",
        f"Put {path}, and no other file, under git here. The commit message is {message}.{details}",
    )
    return Job(phrasings, [" && ".join(steps)], checks, path, files)


def _repair_script(content: Content, depth: int) -> Job:
    path, variable, stray = content.file("sh"), content.word(), content.word()
    offset = content.number()  # only the script says what it is
    script = lines([f"{variable}=$(($1 + {offset}))", f"echo ${variable}"])
    faults = [("echo", "ecko"), (" + ", " - "), (f"${variable}", f"${stray}")]
    faults = content.rng.sample(faults, depth + 1)
    for right, wrong in faults:
        script = script.replace(right, wrong)
    mends = "; ".join(f"s/{wrong}/{right}/".replace("s/$", "s/[$]") for right, wrong in faults)
    trials = [content.number() for _ in range(2)]
    phrasings = (
        f"{path} should print its argument plus the constant in it. Fix it.",
        f"Repair {path}: given a number, it must add its constant and print the sum.",
        f"`bash {path} N` is meant to print N plus a constant, but does not. Mend it; keep the constant.",
    )
    checks = [prints(f"timeout 5 bash {path} {trial}", trial + offset) for trial in trials]
    return Job(phrasings, [f"cat {path}", f"sed -i '{mends}' {path}"], checks, path, {path: script})


def _fix_setting(content: Content, depth: int) -> Job:
    path = content.file("conf")
    settings = {key: content.number() for key in content.words(3 + depth)}
    asked = {key: content.number() for key in content.rng.sample(list(settings), depth + 1)}
    rows = [f"{key}={value}" for key, value in settings.items()]
    comments = [f"# {key} must be {value}" for key, value in asked.items()]
    mends = "; ".join(f"s/^{key}=.*/{key}={value}/" for key, value in asked.items())
    expected = lines([*comments, *(f"{key}={value}" for key, value in (settings | asked).items())])
    phrasings = (
        f"Make the settings in {path} agree with its comments. Keep the comments.",
        f"The comments in {path} say what is wrong with it. Correct only those values.",
        f"Change the values in {path} as its comments ask, and nothing else.",
    )
    solution = [f"cat {path}", f"sed -i '{mends}' {path}"]
    return Job(phrasings, solution, [holds(path, expected)], path, {path: lines(comments + rows)})


FAMILIES = (
    Family("git-commit", ("git", "write"), _git_commit),
    Family("repair-script", ("script", "edit", "inspect"), _repair_script, look_first=True),
    Family("fix-setting", ("text", "edit", "inspect"), _fix_setting, look_first=True),
)
