"""Counts a chat's prompt, for the routes that only count tokens."""

from typing import Any

from gateway.chat.conversation import Conversation
from gateway.generation.body import GenerationBody
from gateway.generation.conversation import render_turn, tokenize_turn
from gateway.generation.params import read_params
from gateway.generation.use import ModelUse
from protocol.tokens import count


async def count_input_tokens(
    conversation: Conversation, body: GenerationBody, fields: dict[str, Any], use: ModelUse
) -> int:
    """Return how many tokens the prompt has, after any truncation that the request asks for."""
    tokens = await tokenize_turn(await render_turn(conversation, use), use)
    if body.truncate_prompt_tokens:
        params = await read_params(fields, use)
        tokens = body.cut_prompt(tokens, use.served.info, params.n_predict)
    return count(tokens)
