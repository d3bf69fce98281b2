"""Who runs in the next step: pure functions of sequences and measured costs."""
