"""The example of `lorimer init --agent`, with scripted replies and a tiny model that has learnt them."""

import json
import re

import torch
from transformers import AutoModelForCausalLM

from lorimer import evaluate
from support.harnesses import fenced
from support.models import ScriptedEngine, save_tiny_model, tiny_tokenizer
from support.rows import write_rows

# The tiny tokenizer spells a query almost letter by letter.
REPLY_TOKENS = 80


def read_questions(project):
    return [json.loads(line) for line in (project / "questions.jsonl").read_text().splitlines()]


def write_query(question):
    product, column = question["id"].split("-")
    return f"SELECT {column} FROM products WHERE name = '{product}'"


def evaluate_scripted(project, model, questions, replies, attempts=1):
    """Run the example's agent and reward on scripted replies. Return the one score, and the engine."""
    engine = ScriptedEngine(tiny_tokenizer(), replies)
    settings = {
        "rows.shared_files": str(project / "shop.sql"),
        "reward.function": f"{project}/reward.py:score",
        "episode.reply_tokens": REPLY_TOKENS,
    }
    rows = write_rows(project / "some.jsonl", questions)
    (score,) = evaluate(
        model, rows, [project / "agent.py"], attempts=attempts, settings=settings, engine=engine, quiet=True
    )
    return score, engine


def solve(question):
    """Return a script that asks the right query, and then repeats what the tool has returned."""

    def reply(prompt):
        result = re.search(r"Result: (\d+)", prompt)
        return f"It is {result[1]}." if result else fenced("sql", write_query(question))

    return reply


def save_model_that_queries(folder, project, questions):
    """Save a tiny model that asks the first question's query, whichever of these questions it is asked.

    Half of its final replies are wrong, so that a group on the first question has different rewards.
    """
    save_tiny_model(folder)
    _, engine = evaluate_scripted(project, folder, questions, solve(questions[0]))
    examples = []
    for prompt, completion in zip(engine.prompts, engine.completions, strict=True):
        examples.append((prompt, completion))
        if "Result:" in engine.tokenizer.decode(prompt):
            examples.append((prompt, engine.spell("No.")))

    model = AutoModelForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        for prompt, completion in examples:
            labels = [-100] * len(prompt) + completion
            loss = model(torch.tensor([prompt + completion]), labels=torch.tensor([labels])).loss
            (loss * len(completion)).backward()  # Each token weighs the same, also in a short reply.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def shrink_for_tiny_model(project, folder):
    """Cut the project down to two questions, and return the settings that train a tiny model on them."""
    trained, held_out = read_questions(project)[:2]
    questions = [trained | {"split": "train"}, held_out | {"split": "held-out"}]
    write_rows(project / "questions.jsonl", questions)
    model = save_model_that_queries(folder, project, questions)
    return [
        f"model={model}",
        f"episode.reply_tokens={REPLY_TOKENS}",
        "train.steps=2",
        "train.tasks_per_step=1",
        "train.group_size=6",
        "evaluation.episodes=2",
    ]


def assert_tiny_run_used_every_part(run):
    """The agent has queried the shared file, the function has read the row, and the model has learnt."""
    episodes = [episode for scores in run.load_round_scores(1) for episode in scores.episodes]
    assert len(episodes) == 12
    assert {episode.harness for episode in episodes} == {"agent.py"}
    assert {0.5, 1.0} <= {episode.reward for episode in episodes}
    parts = {"function/got_rows": 0.1, "function/found_answer": 0.4, "function/gave_answer": 0.0}
    assert parts in [episode.parts for episode in episodes]
    assert list(run.load_held_out_scores()) == ["base", "round-1"]
    assert any(step.gradient_norm for step in run.load_step_metrics(run.graph.unit("train", 1)))
