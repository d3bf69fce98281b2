"""Sampling: from a step's logits to each sequence's next tokens.

The slot loop makes a `SampleRequest` for each sequence of a step, and `draws.py` carries them out.
Each task has a `Sampler`, which takes a row of logits through three phases:

1. Constrain. Add biases (`penalties.py`), and mask what is banned (`bans.py`) or breaks a schema.
2. Run the stages and draw, on one of two paths. Both use the numbers of `random_stages.py`.
   - The fast path (`batched.py`) runs top-k, top-p, min-p and temperature, after `penalties.py`.
     `batch_sampler.py` runs it for all rows at once, if it can on a GPU's best 128 logits of each.
   - The general path (`chain.py`) runs llama.cpp's samplers in any order, on one whole row.
3. Accept. Check the token against a GBNF grammar (`gbnf.py`), and draw again if it is refused.
   Then tell it to all that depends on earlier tokens. `scores.py` computes log-probabilities.

To add a stage:

1. Add it to `Stage` in `protocol/stages.py`, with a letter, and add its fields to `Params`.
2. If llama.cpp has it and it is not random, add it to `NATIVE_STAGES` in `worker/engine/stages.py`,
   and to `STATEFUL_STAGES` if it reads earlier tokens. Otherwise follow XTC: write it in
   `random_stages.py`, and name it in `chain.py`, `stages_in_use` and `chains_around_xtc`.
   A resumed task replays its tokens, and brings no other state than `mu` (`adaptive.py`).
3. That is enough: a task that uses the stage takes the general path. For the fast path, add it to
   `_FAST_ORDER` in `sampler.py`, and to `RowParams` and both draws in `batched.py`. A stage that
   changes each logit independently goes in both classes of `penalties.py` instead.
4. If it leaves the best token best, add it to `_KEEP_BEST_TOKEN` in `sampler.py`, so that greedy
   tasks stay fast.

`tests/worker/sampling/test_batch_sampler.py` checks that all paths pick the same token.
"""
