"""The scheduler: pure functions that choose the next batch from sequences and measured costs.

A *stream* is a sequence that is generating tokens. A *prompt* is one that is in prefill. A *pass*
is one run over the model's weights, which llama.cpp calls a ubatch.
"""
