"""What a harness leaves behind, before the tests have run."""

from dataclasses import dataclass

from lorimer.gateway.conversation import Message
from lorimer.records import ToolUse, Utterance


@dataclass(frozen=True)
class Outcome:
    ending: str
    transcript: list[Message]
    compactions: int = 0

    def utterances(self) -> list[Utterance]:
        return [
            Utterance(
                role=message.role,
                text=message.content,
                reasoning=message.reasoning,
                tool_calls=[
                    ToolUse(id=one.id, name=one.name, arguments=dict(one.arguments)) for one in message.calls
                ],
                answers=message.answers,
                written=message.written,
                call=message.call_index,
            )
            for message in self.transcript
        ]
