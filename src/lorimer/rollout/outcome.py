"""What a harness leaves behind, before the tests have run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorimer.core.records import ModelCall, ToolUse, TranscriptMessage
from lorimer.gateway.conversation import Message


@dataclass(frozen=True)
class HarnessResult:
    ending: str
    transcript: list[Message]
    compactions: int = 0

    @property
    def ends_in_truncated_reply(self) -> bool:
        """Say whether the last reply was cut before it made a call, which a harness takes for an answer."""
        replies = [message for message in self.transcript if message.role == "assistant"]
        return bool(replies) and replies[-1].truncated and not replies[-1].calls

    def utterances(self) -> list[TranscriptMessage]:
        return [
            TranscriptMessage(
                role=message.role,
                text=message.content,
                reasoning=message.reasoning,
                tool_calls=[
                    ToolUse(id=one.id, name=one.name, arguments=dict(one.arguments)) for one in message.calls
                ],
                answers=message.answers,
                written=message.written,
                call=message.call_index,
                truncated=message.truncated if message.role == "assistant" else None,
            )
            for message in self.transcript
        ]


def joined(steps: Sequence[tuple[HarnessResult, list[ModelCall]]]) -> tuple[HarnessResult, list[ModelCall]]:
    """Each step is a conversation of its own, so its calls are a branch of the episode's."""
    (first, calls), *later = steps
    transcript = first.transcript
    for outcome, own in later:
        start = len(calls) or sum(one.call_index is not None for one in transcript)
        calls = calls + [
            one if one.parent is None else one.model_copy(update={"parent": one.parent + start})
            for one in own
        ]
        transcript = transcript + [
            one if one.call_index is None else replace(one, call_index=one.call_index + start)
            for one in outcome.transcript
        ]
    return HarnessResult(steps[-1][0].ending, transcript, sum(one.compactions for one, _ in steps)), calls
