"""Which workers to start, on which devices and how large: pure functions of what was measured."""
