"""A state that goes to the shared tiers holds nothing of a draft's rejected part."""

from dataclasses import replace
from random import Random

import pytest

from protocol.params import Params
from protocol.results import Cancelled, Final, Partial, Progress, Tier
from protocol.tasks import Cancel, Completion
from protocol.tokens import count, pack, unpack
from tests.engines import GPU_COSTS, Bench, engine_of, spec_of
from tests.tiny import tiny_model
from worker.kv.host import host_tier

PARAMS = Params(temperature=0, n_predict=60, ignore_eos=True, n_probs=4)
PLAIN = replace(PARAMS, speculative_n_max=0)
PROMPT = pack(Random(0).choices(range(256), k=100))


def said(results):
    partials = [r for r in results if isinstance(r, Partial)]
    logprobs = [each.logprob for r in partials for score in r.scores for each in score.top]
    return b"".join(r.tokens for r in partials), logprobs


@pytest.mark.parametrize("gpu", [False, True], ids=["CPU", "simulated GPU"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "lfm2", "qwen35"])
def test_another_worker_goes_on_from_a_reply_that_stopped_at_a_rejected_draft(
    tmp_path, architecture, gpu
):
    path = tiny_model(tmp_path / "m.gguf", n_ctx_train=4096, architecture=architecture)
    engine = engine_of(alone := spec_of(path, 2, 256, gpu=gpu))
    task = Completion(id=1, tokens=PROMPT, params=PLAIN, score_output=True)
    reply, logprobs = said(Bench(engine, alone, GPU_COSTS).run(task, until=Final))
    prediction = pack([t if n % 6 < 5 else t ^ 1 for n, t in enumerate(unpack(reply))])
    for cancelled_at in range(19, 26, 2):  # so after each kind of step
        with host_tier(2**24) as shared:
            first = Bench(engine, spec := replace(alone, host_tier=shared), GPU_COSTS)
            first.orders.append(replace(task, params=PARAMS, prediction=prediction))
            results = []
            while count(said(results)[0]) < cancelled_at:
                results += first.step()
            results += first.run(Cancel(1), until=Cancelled)
            first.rest()
            n = count(said(results)[0])
            assert sum(frame.n_tokens for frame in first.frames) > count(PROMPT) + n + 5
            params = replace(PLAIN, n_predict=8)
            going_on = replace(task, tokens=PROMPT + reply[: 4 * n + 4], params=params)
            results = Bench(engine, spec, GPU_COSTS).run(going_on, until=Final)
        start = next(r for r in results if isinstance(r, Progress))
        assert start.tier is Tier.HOST and start.n_cached >= count(PROMPT) + n - 1
        assert unpack(said(results)[0]) == unpack(reply)[n + 1 : n + 9]
        assert said(results)[1] == pytest.approx(logprobs[4 * (n + 1) : 4 * (n + 9)], abs=1e-3)
