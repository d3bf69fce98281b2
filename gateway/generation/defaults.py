"""Flags that only the loaded model can judge. A bad one ends the command, not each request."""

from gateway.chat.answer import enforced, grammar_of
from gateway.chat.errors import ChatError
from gateway.generation.catalog import ServedModel
from gateway.pool.errors import BadTask


async def fault_in_defaults(served: ServedModel) -> str:
    params, schema = served.defaults, served.offer.presentation.json_schema
    size = served.info.vocabulary.size
    if outside := [token for token, _ in params.logit_bias if token >= size]:
        return f"--logit-bias: the token id {outside[0]} is outside the vocabulary of {size}"
    if params.grammar and schema is not None:
        return "--grammar cannot be combined with --json-schema"
    try:
        if params.grammar or schema is not None:
            guide = "" if schema is None else grammar_of(enforced(schema, "--json-schema"))
            await served.pool.tokenizer.check_grammar(params.grammar, guide)
    except (BadTask, ChatError) as error:
        return f"{'--grammar' if params.grammar else '--json-schema'}: {error}"
    return ""
