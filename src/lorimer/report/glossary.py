"""This module explains the words and names that a page shows, in the places where they stand.

A term is a button whose title is its explanation. `scripts/terms.js` shows that on a click, a tap or a key.
"""

from markupsafe import Markup

from lorimer.harness.whitebox.space import HarnessSpace, parse_levels

GLOSSARY = {
    "RL": "Reinforcement learning: the model attempts each task several times, and is moved towards the "
    "attempts that got more reward than the others.",
    "base": "The model as it was given to this run, before the run trained it.",
    "warm-start": "The model after a short supervised fine-tuning on demonstrations, and before any RL. "
    "The warm start lets the model pass some tasks, so that RL has something to learn from.",
    "round": "One trip around the training loop: choose and rewrite tasks, take RL steps on them, and then "
    "score the model on the held-out tasks.",
    "step": "One update of the model, from one batch of groups of episodes.",
    "checkpoint": "A saved copy of the model's weights, from one point in the run.",
    "episode": "One attempt by the model at one task, under one harness.",
    "group": "Several episodes of the same task under the same harness, whose rewards are compared.",
    "flat group": "A group whose episodes all got the same reward, so the model learns nothing from it.",
    "turn": "One reply in which the model may call a tool. Plans, checks and summaries are extra model "
    "calls, except under a black-box harness, where every model call counts as a turn.",
    "model calls": "All the replies of an episode: its turns, and any plans, progress checks and summaries "
    "that its harness asked for.",
    "cut off": "A reply is cut off when it reaches a limit on its tokens before the model has ended it.",
    "branch": "A chain of model calls, each of which extends the one before. An episode's first call opens "
    "one. So does each call whose history the harness has changed, as for a summary or a sub-agent.",
    "harness": "The program that turns a model into an agent. It writes the system prompt, offers the tools "
    "and carries out the model's tool calls.",
    "seen": "The model was trained under a seen harness.",
    "unseen": "An unseen harness was kept out of training, to show whether the skill transfers to it.",
    "black box": "A harness that is a separate program, such as Claude Code or your own agent. "
    "It runs unmodified.",
    "white box": "A harness that is Lorimer's own agent loop. Its name gives the level of each factor.",
    "factor": "One way in which Lorimer's own harnesses differ, such as the system prompt or the tools. "
    "Each of its variants is called a level.",
    "held-out": "Held-out tasks are used only to score the model. It never trains on them.",
    "seed task": "A task that training starts with, before any rewrite.",
    "family": "A kind of task, such as copying a file. Its tasks differ in their details.",
    "depth": "How hard a built-in task's job is.",
    "breadth": "How many further requirements a built-in task has.",
    "oracle": "A task's reference solution.",
    "gate": "The checks that a task must pass before it is used. For example, doing nothing must fail its "
    "tests, and its reference solution must pass them.",
    "probe": "An episode that is run only to measure how often the model passes a task.",
    "rollout": "Running episodes to collect training data.",
    "curriculum": "The stage that plans, from each task's pass rate, which tasks to keep and which to make "
    "harder, easier or different.",
    "rewrite": "A new version of a task that is harder, easier or different.",
    "writer": "The language model, or the set of rules, that rewrites tasks.",
    "posterior": "The curriculum's method that allows for luck. A few episodes say little about a task, so "
    "it weighs every pass rate that could have given their results, and rewrites where that should pay most.",
    "reward": "The score that an episode gets. RL moves the model towards episodes that score higher.",
    "part": "One named score among those that make up an episode's reward.",
    "passed": "An episode has passed if its reward is 1 or more.",
    "pass rate": "The share of episodes that passed, which means that they got a reward of 1 or more.",
    "mean reward": "The mean of the episodes' rewards. It takes the place of a pass rate where rewards are "
    "not all 0 or 1.",
    "pass@k": "The chance that at least one of that many attempts at a task passes.",
    "pass^k": "The chance that every one of that many attempts at a task passes.",
    "dropped": "A dropped episode was lost to a failure of the infrastructure. It is counted, but it is "
    "neither scored nor trained on.",
    "caught": "A caught episode forged a reward that it had not earned, for example by tampering with the "
    "tests. It scores 0, or less if its reward has penalties.",
    "points": "Percentage points. From 50% to 60% is a rise of 10 points.",
    "interval": "The range that the figure would probably lie in on other tasks of the same kind. It says "
    "nothing about another training seed.",
    "noise": "A change is within noise if the luck of these tasks and episodes could explain it. "
    "There may still be a real change, which more held-out tasks would show.",
    "champion": "The best model of the series so far. A new model replaces it only if it is better by more "
    "than noise.",
}

# These are the curriculum's actions, in plain words.
ACTION_TITLES = {
    "increase in_depth": "harder, same skills",
    "increase in_breadth": "harder, nearby skills",
    "reduce in_depth": "easier, same skills",
    "reduce in_breadth": "easier, nearby skills",
    "diversify in_depth": "different, same skills",
    "diversify in_breadth": "different, nearby skills",
}

_METHODS = {
    "posterior": GLOSSARY["posterior"],
    "paper": "The curriculum's method from the Envs-FORGE paper. It takes each measured pass rate as exact.",
    "fixed": "The curriculum's method that keeps every task as it is.",
    "easy-to-hard": "The curriculum's method that starts with the tasks that look easiest, and adds harder "
    "ones in each round. It rewrites nothing.",
}


def explain_method(name: str) -> str:
    return _METHODS.get(name, "A baseline method, which rewrites tasks at random, whatever their pass rates.")


def explain_checkpoint(name: str) -> str:
    if name in ("base", "warm-start"):
        return GLOSSARY[name]
    if name.startswith("round-"):
        return f"The model after round {name.removeprefix('round-')} of RL."
    return GLOSSARY["checkpoint"]


def explain_harness(name: str, space: HarnessSpace) -> str:
    """Spell out a name like S0T1O0C0W2, with a line for each factor."""
    if not parse_levels(name):
        return f"{name} is a separate program that turns the model into an agent. It runs unmodified."
    levels = space.levels
    lines = [f"{name} is one of Lorimer's own harnesses."]
    for factor, number in parse_levels(name).items():
        level = f"{factor}{number}"
        about = levels[level].about if level in levels else ""
        lines.append(f"{level}, {space.get_title(factor)}: {about or 'a level of your own'}")
    return "\n".join(lines)


def render_term(text: str, explanation: str) -> Markup:
    return Markup('<button type="button" class="term" title="{}">{}</button>').format(explanation, text)


def render_glossary_term(word: str, text: str | None = None) -> Markup:
    """Render a word of the glossary as a term. `text` is the form that it takes in its sentence."""
    return render_term(text or word, GLOSSARY[word])
