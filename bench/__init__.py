"""The benchmarks and the soak test. They start real servers, on loopback only.

A row is one benchmark: a workload, the contenders that run it, and the targets that their results
must meet. The usual contenders are slotpool ("ours") and llama-server ("the peer").

    python -m bench --rows one,eight     # run two rows; --help lists them all
    python -m bench --rows one --quick   # tiny sizes, to see that a row works

`__main__` builds a `Rig` (the model, the peer and the devices) and passes it to the row's function
in `rows.ROWS`, which returns a `Row`. `row.run` measures each contender in several rounds, with new
servers every time. `report` compares the results with the targets, and formats them.

To add a row, copy a short one such as `rows/long_prompt.py`:

1. Write the workload, an async function of a `Client` and a `Random` that returns a value for each
   `Metric`. Use only that `Random`, so that all contenders get the same requests. Choose sizes with
   `rig.size(full, quick)`, and raise `BadReply` if a server did not do the work.
2. Return a `Row` with the contenders (`rig.slotpool` and `rig.peers`, or `server_contender` for any
   other command) and the `Target`s.
3. Name it in `rows/__init__.py`, and describe it in docs/performance.md.
"""
