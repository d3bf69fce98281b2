"""Relax a JSON schema: reduce it to the part that a grammar can enforce, and list what is left out.

Start at `Relaxed` in `relax.py`. It first brings each level of a schema to draft 2020-12
(`normalize.py`), and then keeps, translates or omits each keyword (`values.py`, `patterns.py`,
`implied.py`, `references.py`). `whole.py` keeps every keyword, to check a finished reply.
"""
