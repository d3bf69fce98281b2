"""Codex learns of a full context only from a stream that fails with that code.

On any other error it gives up a compaction that does not fit, and so the session.
"""

from collections.abc import Sequence

from aiohttp import web

from gateway.generation.choices import Choice
from gateway.generation.errors import overflow
from gateway.http.errors import ApiError
from gateway.routes.openai.responses.reply import ResponseRenderer


class CodexRenderer(ResponseRenderer):
    def refusal(self, error: ApiError) -> web.Response:
        data = self.opening([]) + self.failure(error)
        return web.Response(body=data, content_type="text/event-stream")

    def closing(self, choices: Sequence[Choice]) -> bytes:
        """It would send the very same request again for an incomplete response."""
        [choice] = choices
        if choice.filled_context:
            n_ctx = choice.n_prompt + choice.n_generated
            return self.failure(overflow("the reply has filled the context", "input", n_ctx))
        return super().closing(choices)
