"""Finished runs of the shapes that a page must do justice to. No model is involved."""

from benchmarks.report.made_up import MadeUp
from lorimer.config.whole import Config
from lorimer.core.records.episodes import REPLY_TRUNCATED, Batch
from lorimer.core.records.tasks import ROW_DIGEST_PREFIX, PassRate, PoolTask
from lorimer.curriculum.plan import Choice
from lorimer.harness.whitebox.space import parse_levels
from lorimer.runs import outputs

FAMILIES = ["copy-file", "create-file", "delete-file", "follow-note", "move-file", "sort-lines"]


class LikeTheDemo(MadeUp):
    """The base model's replies are cut off, a warm start helps, and the unseen harnesses do worse.

    Each task runs once under a seen harness and once under an unseen one. Harnesses that plan first make a
    fourth model call, where three turns are allowed.
    """

    def __init__(self, folder):
        config = Config(
            model="demo",
            builtin={"count": 12, "held_out": 72},
            episode={"max_turns": 3, "reply_tokens": 24},
            warm_start={"demonstrations": 18},
            train={"steps": 2, "tasks_per_step": 2, "group_size": 2},
            evaluation={"episodes": 72},
        )
        super().__init__(folder, config)

    def _evaluate(self, number):
        if number == 0:
            run = self.run
            warm_start = run.graph.warm_start
            self._score(run.graph.checkpoints[0].scored_by, skill=-1)
            demonstrations = Batch(
                groups=[[self._episode(self._train[0], name, 0)] for name in run.harnesses.train]
            )
            run.ledger.run_once(
                warm_start, lambda: run.save_batch(warm_start / outputs.DEMONSTRATIONS, demonstrations)
            )
        super()._evaluate(number)

    def _episode(self, task, harness, skill):
        episode = super()._episode(task, harness, skill - 0.8 * (harness in self.run.harnesses.held_out))
        calls = 4 if parse_levels(harness)["W"] else 3
        changes = {"calls": episode.calls[:calls], "transcript": episode.transcript[: 2 + 2 * calls]}
        if skill < 0:
            reply = episode.transcript[2].model_copy(update={"truncated": True})
            changes = {"calls": episode.calls[:1], "transcript": [*episode.transcript[:2], reply]}
            changes |= {"reward": 0.0, "ending": REPLY_TRUNCATED}
        return episode.model_copy(update=changes)

    def _rates(self, skill):
        rates = {
            task.name: PassRate(attempts=1, reward_sum=self._ease[task.name] > 0) for task in self._train
        }
        return outputs.PassRates(tasks=rates)

    def _tasks(self, prefix, count):
        tasks = super()._tasks(prefix, count)
        return [
            task.model_copy(update={"family": FAMILIES[index * 6 // count]})
            for index, task in enumerate(tasks)
        ]


class OwnAgent(MadeUp):
    """A user's own agent trains on rows, under a reward of two parts, from -2 to 3. Nothing is rewritten."""

    def __init__(self, folder, rows, held_out=40, mark=""):
        folder.mkdir(exist_ok=True)
        (folder / "agent.py").write_text("print('hello')\n")
        config = Config(
            model="own",
            tasks="questions.jsonl",
            harness={"train": [str(folder / "agent.py")]},
            builtin={"count": rows, "held_out": held_out},
            train={"steps": 6, "tasks_per_step": 2, "group_size": 4},
            evaluation={"episodes": held_out},
        )
        super().__init__(folder / "run", config, mark)

    def _rewrite(self, number):
        run = self.run
        rates = self._rates(number - 1).tasks
        kept = {
            "action": "keep",
            "direction": None,
            "score": 1,
            "predicted_pass_rate": 0.5,
            "added_skills": [],
        }
        choices = [Choice(task=name, pass_rate=rate.mean, **kept) for name, rate in rates.items()]
        plan = outputs.Plan(objective=0, choices=choices, unrewritable=list(rates))
        planning, writing = (run.graph.unit(stage, number) for stage in ("curriculum", "synthesis"))
        run.ledger.run_once(planning, lambda: run.save(planning / outputs.PLAN, plan))
        run.ledger.begin(writing)
        run.save(writing / outputs.DIFFS, outputs.Diffs(texts={}))
        run.save(writing / outputs.POOL, outputs.Pool(tasks=self._train, rewrites=[], pass_rates=rates))
        run.ledger.finish(writing, seconds=0)

    def _episode(self, task, harness, skill):
        episode = super()._episode(task, harness, skill)
        parts = {"correct": 3 * episode.reward, f"length{self._mark}": -round(self._rng.uniform(0, 2), 2)}
        return episode.model_copy(
            update={"reward": sum(parts.values()), "parts": parts, "ending": "finished"}
        )

    def _tasks(self, prefix, count):
        tasks = super()._tasks(prefix, count)
        return [
            PoolTask(name=task.name, digest=ROW_DIGEST_PREFIX + task.digest, verified=False) for task in tasks
        ]


class ThreeKindsOfHarness(MadeUp):
    """Each level of T suits another third of the tasks, so harnesses with the same level are truly alike."""

    def _episode(self, task, harness, skill):
        is_suited = self._held_out_index(task) % 3 == parse_levels(harness).get("T", 0)
        return super()._episode(task, harness, skill).model_copy(update={"reward": float(is_suited)})

    def _held_out_index(self, task):
        return self._held_out.index(task) if task in self._held_out else 0
