"""The one path under all dialects, from a request to the jobs that generate its reply.

Start at `generate.py`. A request goes through these, and none of them handles HTTP:

1. `catalog.py` finds its model, and a `ModelUse` (`use.py`) holds its place there.
2. Its dialect builds a `Generation`. `params.py` reads the sampling fields, `prompts.py` or
   `conversation.py` makes the prompt, and `formats.py` and `guides.py` make the grammar.
3. `start` queues the jobs, and returns a `Run` (`run.py`).
4. The run adds each job's output to a `Choice` (`choices.py`), which the dialect renders.

A field that every dialect takes goes in `body.py`. `gateway.routes` says how to add a dialect.
"""
