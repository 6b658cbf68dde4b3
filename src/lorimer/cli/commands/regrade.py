"""`lorimer regrade` scores a run's stored episodes under another reward, and shows which change."""

from argparse import Namespace
from pathlib import Path

from lorimer.cli.arguments import (
    Commands,
    add_command,
    add_json_flag,
    add_set_flag,
    add_trust_reward_flag,
    create_progress,
    get_flag_names,
    parse_count,
    parse_positive_count,
)
from lorimer.core.terminal import print_json


def register(commands: Commands) -> None:
    command = add_command(commands, "regrade", regrade, "score a run's episodes under another reward")
    command.add_argument("run", metavar="RUN", help="a run, or an eval's --out")
    command.add_argument(
        "--config", type=Path, metavar="FILE", help="use this file's [reward] (default: the run's own)"
    )
    add_set_flag(command, "reward.function=new.py:score")
    add_trust_reward_flag(command)
    command.add_argument(
        "--show", type=parse_count, default=20, metavar="N", help="list this many changes (default: 20)"
    )
    add_json_flag(command)

    episodes = command.add_argument_group("which episodes (each filter is repeatable)")
    episodes.add_argument("--kind", action="append", default=[], choices=["training", "evaluation"])
    episodes.add_argument("--round", action="append", default=[], type=parse_positive_count, metavar="N")
    episodes.add_argument("--task", action="append", default=[], metavar="NAME")
    episodes.add_argument("--harness", action="append", default=[], metavar="NAME")
    amount = episodes.add_mutually_exclusive_group()
    amount.add_argument(
        "--limit",
        type=parse_positive_count,
        metavar="N",
        help="a sample of whole groups with up to N episodes (default: 200 with a new judge, or else all)",
    )
    amount.add_argument("--all", action="store_true", help="every episode, even with a new judge")


def regrade(arguments: Namespace) -> int:
    from lorimer.api.regrade.groups import EpisodeFilter
    from lorimer.api.regrade.regrading import RegradeRequest, regrade_episodes
    from lorimer.cli.regrade_output import build_regrade_json, print_regrade
    from lorimer.store.locations import open_store

    wanted = EpisodeFilter(
        kinds=arguments.kind,
        rounds=arguments.round,
        tasks=arguments.task,
        harnesses=arguments.harness,
    )
    request = RegradeRequest(
        config_file=arguments.config,
        overrides=arguments.set,
        trusts_reward=arguments.trust_reward,
        wanted=wanted,
        limit=arguments.limit,
        everything=arguments.all,
        names=get_flag_names("regrade"),
    )
    result = regrade_episodes(open_store(arguments.run), request, create_progress())
    if arguments.json:
        print_json(build_regrade_json(result))
    else:
        print_regrade(result, arguments.run, arguments.show)
    return 1 if result.failed or result.stopped or not result.regraded_episodes else 0
