"""Sampling: from a step's logits to each sequence's next tokens.

The slot loop makes a `SampleRequest` for each sequence of a step, and `draws.py` carries them out.
Each task has a `Sampler`, which takes a row of logits through three phases:

1. Constrain. Add biases (`penalties.py`), and mask what is banned (`bans.py`) or breaks a schema.
   A token that a `TokenForcer` dictates skips this phase and the next.
2. Run the stages and draw, on one of two paths. Both use the numbers of `random_stages.py`.
   - The fast path (`batched.py`) runs top-k, top-p, min-p and temperature, after `penalties.py`.
     `batch_sampler.py` runs it for all rows at once, if it can on a GPU's best 128 logits of each.
   - The general path (`chain.py`) runs llama.cpp's samplers in any order, on one whole row.
3. Accept. Check the token against a GBNF grammar (`gbnf.py`), and draw again if it is refused.
   Then tell it to all that depends on earlier tokens. `scores.py` computes log-probabilities.

To add a stage:

1. Add it to `Stage` and `_LETTERS` in `protocol/stages.py`, and add its fields to `Params`.
   A worker of the last release would refuse it, so keep it out of `DEFAULT_STAGES`, and add a
   `Feature` (docs/architecture.md, "The protocol"). If its field alone is to turn it on, have
   `stages_in_use` in `worker/engine/stages.py` insert it.
2. If llama.cpp has it and it is not random, add it to `NATIVE_STAGES` in that file, and to
   `STATEFUL_STAGES` if it reads earlier tokens. Otherwise write it in Python, on `Candidates`.
   XTC is the only such stage so far: `chains_around_xtc` splits llama.cpp's chain where it stands,
   and `SamplerChain.draw` runs it between the parts. Both must learn to tell your stage from XTC.
   A resumed task replays its tokens, and brings no other state than `mu` (`adaptive.py`).
3. A task that uses the stage takes the general path. For the fast path, add it to
   `_FAST_ORDER` in `sampler.py`, and to `RowParams` and both draws in `batched.py`. A stage that
   changes each logit independently goes in both classes of `penalties.py` instead.
4. If it leaves the best token best, add it to `_KEEP_BEST_TOKEN` in `sampler.py`, so that greedy
   tasks stay fast.

In `tests/worker/sampling`, add a row to the table in `test_sampler.py`, which says what each stage
leaves. `test_batch_sampler.py` checks that all paths pick the same token.
"""
