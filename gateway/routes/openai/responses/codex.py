"""Replies for Codex, which learns of a full context only from a stream's failure event.

On any other error it gives up a compaction that does not fit, and with that the session.
"""

from collections.abc import Sequence

from gateway.generation.choices import Choice
from gateway.generation.errors import overflow_error
from gateway.routes.blocks import Block
from gateway.routes.openai.responses.envelope import Json
from gateway.routes.openai.responses.reply import ResponseRenderer


class CodexRenderer(ResponseRenderer):
    """Reports a full context as a failed response with the code context_length_exceeded."""

    def closing(self, choices: Sequence[Choice]) -> bytes:
        """Fail a reply that filled the context. Codex would repeat an incomplete one's request."""
        [choice] = choices
        if choice.filled_context:
            n_ctx = choice.n_prompt + choice.n_generated
            return self.failure(overflow_error("the reply has filled the context", "input", n_ctx))
        return super().closing(choices)

    def _finished_item(self, block: Block, choice: Choice, *, last: bool) -> Json:
        """Give reasoning only as a summary, since Codex can be set to show its content too."""
        item = super()._finished_item(block, choice, last=last)
        if item["type"] == "reasoning":
            del item["content"]
        return item
