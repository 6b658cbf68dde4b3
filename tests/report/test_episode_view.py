"""One episode, recorded by the real gateway, stored, and drawn in Chromium as both pages draw it."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from lorimer.core.records.episodes import CAUGHT, Batch, Episode
from lorimer.core.records.texts import Evidence, SourceScore, ToolUse, TranscriptMessage
from lorimer.gateway.conversation import Message, Request, Tool, make_text_schema
from lorimer.gateway.prompt_log import build_prompt_log
from lorimer.report.embedded_data import embed_list, share_repeated_texts
from lorimer.report.episode_view import ViewLimits, build_episode_view
from lorimer.report.rendering import create_environment, join_scripts
from lorimer.rollout.episode import _convert_message
from lorimer.store.batches.reading import load_batch
from lorimer.store.batches.writing import save_batch
from lorimer.store.folder import FolderStore
from support.browser import DESKTOP, HOSTILE, PHONE, fits_its_window, open_tab, press
from support.models import scripted_gateway

TOOLS = (Tool("bash", "Runs one command.", make_text_schema("command")),)
CALL = 'Looking.\n```bash\nsqlite3 shop.db "SELECT count(*)\nFROM orders"\n```'
EVIDENCE = Evidence(
    output="1 failed: the total is wrong",
    tests={"test_total": "failed", "test_file": "passed"},
    diff="--- /dev/null\n+++ /app/total\n+41",
    task={"answer": "42"},
    scores={
        "tests": SourceScore(value=0, weight=2),
        "function": SourceScore(value=0.75, parts={"format": 1, "length": -0.25}),
        "judge": SourceScore(value=0.5, explanation="It never checked its sum."),
    },
)


def record(system="Be brief.", observation="41"):
    """Return an episode that calls a tool, is cut off, is compacted and answers; and also its engine."""
    gateway = scripted_gateway([CALL, "so " * 100, "41"], reply_tokens=90, context_tokens=400_000)
    recording = gateway.open_episode(0)

    def ask(*messages, purpose="act"):
        reply = recording.complete(Request(list(messages), TOOLS, purpose=purpose))
        with ThreadPoolExecutor() as pool:  # Playwright keeps an event loop running on this thread.
            return pool.submit(lambda: asyncio.run(reply)).result().message

    opening = [Message("system", system), Message("user", "How many orders are there?")]
    call = ask(*opening)
    ask(*opening, call, Message("tool", observation, answers=call.calls[0].id), purpose="summary")
    ask(*opening, Message("user", "Earlier turns: it counted."))
    episode = Episode(
        task="orders",
        harness="mine",
        reward=0.3125,
        ending="finished",
        calls=recording.calls,
        transcript=list(map(_convert_message, recording.transcript)),
        evidence=EVIDENCE,
        prompt_log=build_prompt_log([recording.prompt_recorder]),
    )
    return episode, gateway.engine


def view_of(episode, **limits):
    return build_episode_view(episode.summarize(), episode.texts, ViewLimits(**limits))


@contextmanager
def drawn(browser, episode, width=DESKTOP, **limits):
    """The episode is the second of two in an embedded list, so it is drawn from texts that they share."""
    view = view_of(episode, **limits)
    environment = create_environment()
    style = "".join(environment.get_template(name).render() for name in ("style.css", "episode.css"))
    with open_tab(browser, width, "about:") as page:
        page.set_content(f"<!doctype html><style>{style}</style><body>")
        page.add_script_tag(content=join_scripts(["common", "episode_text", "episode"]))
        page.evaluate(
            "async text => document.body.append(drawEpisodeView((await decodeEmbeddedList(text))[1]))",
            embed_list(share_repeated_texts([view, view]), 10**7).text,
        )
        yield page


def open_everything(page):
    page.evaluate("""async () => {
        for (let depth = 0; depth < 3; depth++) {
            document.querySelectorAll("details").forEach((details) => (details.open = true));
            await new Promise((resolve) => setTimeout(resolve, 20));
        }
        document.querySelectorAll(".expand").forEach((button) => button.click());
    }""")


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_a_stored_episode_explains_its_reward_its_cut_and_its_prompts_by_keyboard(browser, tmp_path, width):
    episode, engine = record(system="\n".join(f"Rule {number}." for number in range(100)))
    store = FolderStore(str(tmp_path))
    save_batch(store, "batch.json", Batch(groups=[[episode]]))

    with drawn(browser, load_batch(store, "batch.json").episodes[0], width) as page:
        rows = page.locator(".scores tr").all_inner_texts()
        assert [row.split() for row in rows[1:]] == [
            ["tests", "0", "2", "0"],
            ["function", "0.75", "1", "0.188"],
            ["format", "1"],
            ["length", "-0.25"],
            ["judge", "0.5", "1", "0.125"],
            ["weighted", "mean", "0.313"],
        ]
        expect(page.locator(".evidence pre")).to_have_text(
            ["It never checked its sum.", "41", "42", "1 failed: the total is wrong"]
        )
        assert (
            page.locator(".tool-call pre").text_content() == 'sqlite3 shop.db "SELECT count(*)\nFROM orders"'
        )
        expect(page.locator(".tool")).to_contain_text("result of bash")

        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".cut")).to_be_focused()
        expect(page.locator(".cut")).to_be_in_viewport()
        expect(page.locator(".cut")).to_contain_text(
            "after 90 tokens, because it reached the limit for one reply"
        )
        expect(page.locator(".assistant").nth(1)).to_contain_text("a summary, which is not a turn")
        expect(page.locator(".branch")).to_have_count(1)
        expect(page.locator(".assistant").last.locator(".branch")).to_be_visible()

        for index in (1, 2):  # The second call continues the first, and the third starts anew.
            page.keyboard.press("Tab")
            page.keyboard.press("Enter")
            prompt = page.locator(".exact").nth(index).locator("pre").first
            expect(prompt.locator(".expand")).to_be_visible()
            page.keyboard.press("Tab")
            page.keyboard.press("Enter")
            expect(prompt).to_be_focused()
            assert prompt.text_content() == engine.text(index)

        press(page.locator(".tools > summary"))
        press(page.locator(".tool-definition > summary"))
        expect(page.locator(".tool-definition pre")).to_contain_text(["Runs one command.", '"required": ['])
        open_everything(page)
        assert fits_its_window(page)


def test_whatever_a_model_writes_stays_visible_text(browser):
    text = f"{HOSTILE}\u202egnp.exe\x1b[2J\r\x00\U000e0041 مرحبا 👩‍💻"
    shown = HOSTILE.replace("\u2028", r"\u{2028}") + r"\u{202e}gnp.exe\x1b[2J\r\x00\u{e0041}" + " مرحبا 👩‍💻"
    episode, _ = record(system=text, observation="x" * 20_000)
    call = ToolUse(id="1", name=text, arguments={text: text})
    episode.transcript.append(
        TranscriptMessage(role="assistant", text=text, reasoning=text, tool_calls=[call])
    )
    score = SourceScore(value=0, parts={text: 0}, explanation=text)
    evidence = Evidence(
        problem=text,
        output=text,
        tests={text: "failed"},
        diff=text,
        task={text: text},
        scores={"judge": score},
    )

    with drawn(browser, episode.model_copy(update={"evidence": evidence}), PHONE) as page:
        assert page.locator(".tool").bounding_box()["height"] < 800
        open_everything(page)
        for place in (
            *(".alarm", ".part th", ".task-fields small", ".task-fields pre", ".tests pre", ".output pre"),
            *(".diff", ".system pre", ".exact pre", ".tool-call code", ".tool-call small", ".tool-call pre"),
        ):
            assert any(shown in found for found in page.locator(place).all_text_contents()), place
        assert not set("\u202e\x1b\r\x00") & set(page.locator("body").text_content())
        assert page.locator("img, b").count() == 0 and fits_its_window(page)
        assert page.locator(".tool pre").text_content() == "x" * 20_000


def test_it_says_why_an_episode_was_caught_and_what_was_not_recorded(browser):
    episode, _ = record()
    evidence = Evidence(problem="it replaced pytest", diff="+++ /usr/bin/pytest\n+exit 0")
    old = episode.model_copy(update={"reward": 0, "ending": CAUGHT, "evidence": evidence, "prompt_log": None})
    with drawn(browser, old) as page:
        expect(page.locator(".alarm")).to_have_text("Caught, and scored 0: it replaced pytest")
        expect(page.locator(".diff .added")).to_be_visible()
        expect(page.locator(".conversation")).to_contain_text("stored without its tools and rendered prompts")
        expect(page.locator(".conversation")).to_contain_text("Its history branched")
        expect(page.locator(".cut")).to_contain_text("did not record which")
    with drawn(browser, old.model_copy(update={"reward": -0.25})) as page:
        expect(page.locator(".alarm")).to_have_text("Caught, and scored -0.25: it replaced pytest")

    log = episode.prompt_log
    calls = [call.model_copy(update={"pieces": []}) for call in log.calls]
    external = episode.model_copy(
        update={"prompt_log": log.model_copy(update={"pieces": [], "calls": calls})}
    )
    with drawn(browser, external) as page:
        expect(page.locator(".conversation")).to_contain_text(
            "An external model applies its own chat template"
        )
        expect(page.locator(".tools")).to_have_text("1 tool offered")
        expect(page.get_by_text("as the model saw it")).to_have_count(0)

    with drawn(browser, episode, later_prompt_characters=0) as page:
        open_everything(page)
        assert [exact.locator(".left-out").count() for exact in page.locator(".exact").all()] == [0, 1, 1]


def test_a_secret_is_masked_in_every_part_of_the_view(monkeypatch):
    secret = "k3y-0123456789abcdefghij"
    monkeypatch.setenv("SHOP_API_KEY", secret)
    episode, _ = record(system=f"Use {secret}.", observation=f"{'x' * 40}{secret}{'x' * 200}")
    call = ToolUse(id="1", name=secret, arguments={secret: [secret]})
    episode.transcript.append(
        TranscriptMessage(role="assistant", text=secret, tool_calls=[call], written="a")
    )
    score = SourceScore(value=0, parts={secret: 0}, explanation=secret)
    evidence = Evidence(
        problem=secret,
        output=secret,
        tests={secret: "failed"},
        diff=secret,
        task={secret: secret},
        scores={"judge": score},
        harness_output=secret,
    )
    data = json.dumps(view_of(episode.model_copy(update={"evidence": evidence}), text_characters=100))
    assert "k3y-" not in data and "[SHOP_API_KEY]" in data


def test_a_harnesss_long_prompt_takes_room_about_once_in_the_store_and_in_a_page(tmp_path):
    rng = random.Random(0)
    rules = "\n".join(rng.randbytes(40).hex() for _ in range(1000))
    episode, _ = record(system=rules)
    episodes = [episode.model_copy(update={"task": str(number), "calls": []}) for number in range(20)]

    save_batch(FolderStore(str(tmp_path)), "batch.json", Batch(groups=[episodes]))
    assert sum(file.stat().st_size for file in tmp_path.glob("batch/texts/*")) < 2 * len(rules)
    embedded = embed_list(share_repeated_texts([view_of(episode) for episode in episodes]), 2 * len(rules))
    assert embedded.kept == 20
