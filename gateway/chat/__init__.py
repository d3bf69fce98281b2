"""Chat: turn a conversation into a prompt and a grammar, and generated text into events.

Start at `Chat.prepare` in `chat.py`. It takes a `Conversation` and returns a `Turn`, which holds
the prompt, an llguidance grammar for the reply, and a parser that makes the events of `events.py`.

The prompt
    template, leniency, bound   run the model's Jinja template
    samples, traits             find out what the template supports, by rendering sample messages
    history, reshape, prompt    adapt the messages to that, and render them
    variables, prefill          set the template's variables; continue an assistant message
    escaping                    keep a client's text from becoming special tokens
The reply
    formats/                    each model family's layout of reasoning, text and tool calls
    arguments/                  each notation of a call's arguments
    reply, reasoning            what one reply may contain
    lark, cursor, pattern       building blocks of grammars and of streaming parsers
    parser, output              generated text to events
Schemas
    tools, parameters, answer   the request's tools and response format
    relaxing/, schema           reduce a JSON schema to what llguidance can enforce
    schemas_to_check            the rest, which is checked when the reply is finished
    inputs/                     the Lark grammars of custom tools

To add a tool-call format, see `formats/__init__.py`.
"""
