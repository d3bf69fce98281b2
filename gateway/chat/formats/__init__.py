"""How each family of models lays out a reply: its reasoning, its text and its tool calls.

Start at `format.py`. A `Format` is only data: `grammar.py` builds a reply's grammar from it, and
`reader.py` parses a reply by it. `find.py` chooses a template's format, from `table.py` or else
by deriving it from rendered samples (`derive.py`).

Most new models need no code, since their format is derived. To add one that cannot be:

1. Write its `Format` in `table.py`.
2. List it there in `_BEFORE_DERIVING`, with strings that identify its template.
3. If its arguments are in a new notation, implement `Arguments` in `gateway/chat/arguments`.

`tests/gateway/chat/test_families.py` tries every template in llama.cpp's source.
"""
