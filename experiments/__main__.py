"""Run a question's arms with each seed, or resume them, and write its tables and its plot."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from experiments.arms import run_arms
from experiments.plot import plot
from experiments.question import Question, list_questions, read_question
from experiments.tables import savings_table, scores_table, tokens_table
from experiments.trials import EvaluationTasks
from lorimer.core.errors import InputError, LorimerError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__, allow_abbrev=False)
    parser.add_argument("name", help=f"one of {', '.join(list_questions())}")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--trials", type=Path, help="where finished runs' scores are saved (OUT/trials)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13], help="tune on other seeds")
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
    # Each config is loaded first, so that a mistake is refused now and not hours from now.
    for arm in question.arms:
        question.load_arm(arm, 0, arguments.set)
    if arguments.tasks and not arguments.tasks.exists():
        raise InputError(f"--tasks: {arguments.tasks} does not exist")
    tasks = EvaluationTasks.read(arguments.tasks) if arguments.tasks else None

    out = arguments.out.resolve()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out: cannot make the folder {out}: {error.strerror}") from error

    seeds = list(dict.fromkeys(arguments.seeds))
    trials_folder = (arguments.trials or out / "trials") / arguments.name
    arms = run_arms(question, seeds, arguments.set, tasks, out, trials_folder, arguments.jobs)

    text = f"## {question.question}\n\n{scores_table(arms, question.comparisons)}"
    if not question.evaluation_harnesses:
        text += f"\n{tokens_table(arms)}"
        plot(arms, question.question, out / f"{arguments.name}.png")
    if question.shares_warm_start:
        text += f"\n{savings_table(arms, question.baselines)}"
    (out / f"{arguments.name}.md").write_text(text)
    print(text)


if __name__ == "__main__":
    sys.exit(main())
