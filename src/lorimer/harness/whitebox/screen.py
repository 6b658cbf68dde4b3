"""This module adapts a white-box harness's options to a task that has a screen."""

from lorimer.harness.whitebox.options import AgentOptions
from lorimer.harness.whitebox.space import HarnessSpace, format_harness_name
from lorimer.tasks.screen.settings import Screen

# These take the place of the prompts of the levels S0, S1 and S2, which speak of terminals and files.
_SCREEN_PROMPTS = (
    "You use a screen. Call one tool per reply. Say Done when finished.",
    "Welcome to Acme Desk Pro! Our assistant calls one tool per reply and says Done when finished.",
    "You are a wizard at a magic mirror. Cast one tool per reply, and cry Done when the quest ends.",
)
_SCREEN_PROMPT_BY_PROMPT = {
    HarnessSpace().build_options(format_harness_name({"S": level})).system_prompt: prompt
    for level, prompt in enumerate(_SCREEN_PROMPTS)
}
_SHELL_TOOLS = ("bash", "read", "write", "edit")


def adapt_to_screen(options: AgentOptions, screen: Screen | None) -> AgentOptions:
    """Return the options for a task with this screen. A user's own prompt and extra tools stay."""
    if screen is None:
        return options
    prompt = _SCREEN_PROMPT_BY_PROMPT.get(options.system_prompt, options.system_prompt)
    options = options.model_copy(update={"system_prompt": prompt})
    if screen.shell:
        return options
    distractors = [kind for kind in options.tools if kind not in _SHELL_TOOLS]
    # The model could not read a summary that went into a file.
    return options.model_copy(update={"tools": distractors, "summary_file": None})
