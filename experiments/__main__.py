"""Run a question's arms with each seed, or go on with them, and write its tables and plot."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments.batch import run_arms
from experiments.findings import savings_table, scores_table, tokens_table
from experiments.plot import plot
from experiments.question import Question, names, read_question
from experiments.trials import ExamTasks
from lorimer.core.errors import InputError, LorimerError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__, allow_abbrev=False)
    parser.add_argument("name", help=f"one of {', '.join(names())}")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--trials", type=Path, help="where finished runs' scores are kept (OUT/trials)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13], help="tune on others")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every arm")
    parser.add_argument("--tasks", type=Path, help="score the last models on these, such as a benchmark's")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, which share the cores")
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        _answer(read_question(arguments.name), arguments)
    except LorimerError as error:
        print(f"experiments: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    return 0


def _answer(question: Question, arguments: argparse.Namespace) -> None:
    out, seeds = arguments.out.resolve(), list(dict.fromkeys(arguments.seeds))
    for arm in question.arms:  # a mistake is refused now, not hours from now
        question.settings(arm, 0, arguments.set)
    if arguments.tasks and not arguments.tasks.exists():
        raise InputError(f"--tasks: {arguments.tasks} does not exist")
    tasks = ExamTasks.at(arguments.tasks) if arguments.tasks else None
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: cannot make the folder {out}: {error.strerror}") from error
    kept = (arguments.trials or out / "trials") / arguments.name
    arms = run_arms(question, seeds, arguments.set, tasks, out, kept, arguments.jobs)
    text = f"## {question.question}\n\n{scores_table(arms, question.against)}"
    if not question.exams:
        text += f"\n{tokens_table(arms)}"
        plot(arms, question.question, out / f"{arguments.name}.png")
    if question.shares_warm_start:
        text += f"\n{savings_table(arms, question.baselines)}"
    (out / f"{arguments.name}.md").write_text(text)
    print(text)


if __name__ == "__main__":
    sys.exit(main())
