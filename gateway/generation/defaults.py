"""Checks the flags that need a loaded model, so that a bad one fails the start, not requests."""

from gateway.chat.answer import enforceable_schema, grammar_of
from gateway.chat.errors import ChatError
from gateway.generation.catalog import ServedModel
from gateway.pool.errors import BadTask


async def find_bad_default(served: ServedModel) -> str | None:
    """Return what is wrong with a model's default biases, grammar or schema, if anything."""
    params = served.defaults
    schema = served.config.chat_settings.json_schema
    size = served.info.vocabulary.size
    if outside := [token for token, _ in params.logit_bias if token >= size]:
        return f"--logit-bias: the token id {outside[0]} is outside the vocabulary of {size}"
    if params.grammar and schema is not None:
        return "--grammar cannot be combined with --json-schema"
    try:
        if params.grammar or schema is not None:
            guide = (
                "" if schema is None else grammar_of(enforceable_schema(schema, "--json-schema"))
            )
            await served.pool.tokenizer.check_grammar(params.grammar, guide)
    except (BadTask, ChatError) as error:
        return f"{'--grammar' if params.grammar else '--json-schema'}: {error}"
    return None
