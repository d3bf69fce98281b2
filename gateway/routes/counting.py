"""The size of a chat's prompt, for the routes that only count."""

from typing import Any

from gateway.chat.conversation import Conversation
from gateway.generation.body import GenerationBody
from gateway.generation.conversation import prepare, prompt_tokens
from gateway.generation.params import read_params
from gateway.generation.use import ModelUse
from protocol.tokens import count


async def counted(
    conversation: Conversation, body: GenerationBody, fields: dict[str, Any], use: ModelUse
) -> int:
    tokens = await prompt_tokens(await prepare(conversation, use), use)
    if body.truncate_prompt_tokens:
        params = await read_params(fields, use)
        tokens = body.cut_prompt(tokens, use.served.info, params.n_predict)
    return count(tokens)
