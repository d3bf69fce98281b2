"""The vocabulary-only process: it settles text and grammars before a request is admitted."""
