"""Custom tools, whose input is one string that must match the client's Lark grammar.

Start at `InputGrammar` in `grammar.py`, which embeds that grammar in a reply's. `parsing.py` reads
the client's grammar, and `json_strings.py` adapts its regular expressions to JSON's escapes.
"""
