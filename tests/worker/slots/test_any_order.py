"""The real loop and engine, under any order of arrivals, cancels, preemptions and evictions.

The manager's books are checked after every step, and each reply against a cold run.
"""

from collections import Counter
from dataclasses import replace
from itertools import count, cycle
from random import Random

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from protocol.launch.values import SpecType
from protocol.params import Params
from protocol.results import Failure, Final, Partial, Preempted, Progress, PromptScores
from protocol.tasks import Cancel, Completion, Resume, SlotErase
from protocol.tokens import pack, unpack
from tests.engines import CPU_COSTS, GPU_COSTS, Bench, engine_of, spec_of
from tests.tiny import tiny_model

N_SLOTS = 3
KINDS = {  # architecture, context, cells, settings, capabilities
    "dense": ("llama", 256, 256, {}, {"n_spare": 3, "reads_own_cells": True}),
    "dense, no spares": ("llama", 256, 512, {}, {}),
    "dense, separate": ("llama", 256, None, {"unified": False}, {}),
    "dense, shifting": ("llama", 160, 512, {"context_shift": True}, {"n_spare": 3}),
    "hybrid": ("lfm2", 256, 256, {}, {}),
    "hybrid, with snapshots": ("lfm2", 256, 256, {}, {"n_snapshots": 3}),
    "hybrid, separate": ("lfm2", 256, None, {"unified": False}, {}),
    "delta net": ("qwen35", 256, 256, {"n_rollback": 3}, {}),
    "delta net, with snapshots": ("qwen35", 256, 256, {"n_rollback": 3}, {"n_snapshots": 3}),
    "delta net, with its head": ("qwen35", 256, 256, {"speculation": (SpecType.DRAFT_MTP,)}, {}),
    "recurrent": ("mamba", 256, None, {}, {}),
    "windowed": ("gemma2", 256, 256, {}, {}),
    "windowed, with snapshots": ("gemma2", 256, 256, {}, {"n_snapshots": 3}),
    "windowed, crowded": ("gemma2", 256, 256, {"n_ubatch": 256}, {}),
    "windowed, separate": ("gemma2", 256, None, {"unified": False}, {}),
}
MACHINES = [  # costs, and the bytes of the host tier
    (GPU_COSTS, 2**24),
    (GPU_COSTS, 0),
    (CPU_COSTS, 200_000),
    (CPU_COSTS, 2**24),
    (replace(GPU_COSTS, copy_byte=2e-7), 2**24),
    (GPU_COSTS, 200_000),
]
MANNERS = [
    {"params": Params(temperature=0)},
    {"params": Params(seed=1, top_k=5, presence_penalty=1.5, ignore_eos=True)},
    {"params": Params(seed=2, top_k=0, min_p=0.5)},
    {"params": Params(temperature=0, stop=("a", "T", "7", "in"))},
    {"params": Params(temperature=0, n_probs=2), "score_output": True, "score_prompt": True},
    {"params": Params(temperature=0, logit_bias=((65, 100.0),))},  # so drafts are right
    {"params": Params(seed=3, top_k=3), "guide": 'start: ("a long and fixed text " /[0-9]{3}/)+'},
    {"params": Params(temperature=0), "salt": "other"},
]


def text(seed, n):
    return Random(seed).choices(range(256), k=n)


def cold_run(bench, task):
    """With no cache and no draft."""
    params = replace(task.params, cache_prompt=False, speculative_n_max=0)
    reply = Reply(replace(task, params=params))
    for result in bench.run(reply.task, until=Final):
        reply.take(result)
    return reply


class Reply:
    def __init__(self, task):
        self.task, self.tokens, self.text, self.end = task, b"", "", None

    def take(self, result):
        if isinstance(result, Partial):
            self.tokens, self.text = self.tokens + result.tokens, self.text + result.text
        elif isinstance(result, Final):
            self.end = result.stop_type, result.stopping_word, result.truncated


@pytest.mark.parametrize("gpu", [False, True], ids=["CPU", "simulated GPU"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_reply_is_that_of_a_cold_run(tmp_path, kind, gpu):
    architecture, n_ctx, n_cells, flags, capabilities = KINDS[kind]
    path = tiny_model(tmp_path / "m.gguf", n_ctx_train=4096, architecture=architecture)
    spec = spec_of(path, N_SLOTS, n_ctx, n_cells, gpu=gpu, **flags)
    engine, seen = engine_of(spec, **capabilities), Counter()
    machines = cycle(MACHINES)

    class Gateway(RuleBasedStateMachine):
        @initialize()
        def start(self):
            costs, host_bytes = next(machines)
            self.bench = Bench(engine, replace(spec, host_bytes=host_bytes), costs)
            self.ids, self.running, self.queue, self.replies = count(1), {}, [], []
            self.full = False

        @rule(seeds=st.lists(st.integers(0, 2**16), min_size=1, max_size=4))
        def arrive(self, seeds):
            for random in map(Random, seeds):
                prompt = text(random.randrange(2), 50) + text(random.randrange(9), 45)
                if ended := [r for r in self.replies if r.end and random.random() < 0.3]:
                    prompt = unpack(ended[-1].task.tokens + ended[-1].tokens)[:140]
                prompt = prompt[: -random.choice([1, 3, 40])] + text(random.random(), 6)
                manner = random.choice(MANNERS)
                params = replace(manner["params"], n_predict=random.choice([0, 1, 5, 30, 70]))
                self.replies.append(
                    Reply(Completion(tokens=pack(prompt), **manner | {"params": params}))
                )
                self.queue.append((self.replies[-1], random.randrange(N_SLOTS)))
            self.step(1)

        @rule(seed=st.integers(0, 2**16))
        def repeat(self, seed):
            """With a prediction that is often wrong, so that drafts are cut at any depth."""
            random = Random(seed)
            for earlier in random.sample(self.replies, min(len(self.replies), 2)):
                tokens = [t if random.random() < 0.85 else 7 for t in unpack(earlier.tokens)]
                self.replies.append(Reply(replace(earlier.task, prediction=pack(tokens))))
                self.queue.append((self.replies[-1], random.randrange(N_SLOTS)))
            self.step(8)

        @rule(pick=st.integers(0, N_SLOTS))
        def cancel(self, pick):
            if ids := sorted(self.running):
                self.bench.orders.append(Cancel(ids[pick % len(ids)]))

        @rule()
        def erase(self):
            if free := self.free_slots():
                self.bench.orders.append(SlotErase(id=next(self.ids), slot=free[0]))

        @rule(n=st.integers(1, 40))
        def step(self, n):
            for _ in range(n):
                while self.queue and not self.full and (free := self.free_slots()):
                    reply, pick = self.queue.pop(0)
                    task = replace(reply.task, id=next(self.ids), slot=free[pick % len(free)])
                    if reply.tokens:
                        resume = Resume(reply.tokens, len(reply.text))
                        task = replace(task, resume=resume, score_prompt=False)
                    self.running[task.id] = reply, task.slot
                    self.bench.orders.append(task)
                for result in self.bench.step():
                    self.book(result)

        def free_slots(self):
            return sorted({*range(N_SLOTS)} - {slot for _, slot in self.running.values()})

        def book(self, result):
            assert not isinstance(result, Failure), result
            if result.id not in self.running:
                return
            reply, _ = self.running[result.id]
            reply.take(result)
            seen["cached"] += isinstance(result, Progress) and result.n_cached > 0
            if isinstance(result, Final):
                seen["accepted"] += result.n_accepted
                seen["rejected"] += result.n_drafted - result.n_accepted
            if not isinstance(result, Partial | Progress | PromptScores):
                del self.running[result.id]
                self.full = isinstance(result, Preempted) and bool(self.running)
            if isinstance(result, Preempted):
                seen["preempted"] += 1
                self.queue.insert(0, (reply, 0))

        def teardown(self):
            if not hasattr(self, "bench"):
                return
            for _ in range(5000):
                if self.running or self.queue:
                    self.step(1)
            assert not (self.running or self.queue)
            stored = {id for frame in self.bench.frames for id, _ in frame.stored}
            evicted = {id for frame in self.bench.frames for id in frame.evicted}
            assert evicted <= stored
            seen["evicted"] += len(evicted)
            cold = Bench(engine, spec, CPU_COSTS)
            for id, reply in enumerate(self.replies, 1):
                alone = cold_run(cold, replace(reply.task, id=id))
                assert alone.tokens.startswith(reply.tokens)
                if reply.end:
                    assert (reply.tokens, reply.text, reply.end) == (
                        alone.tokens,
                        alone.text,
                        alone.end,
                    )

    # Hypothesis draws other examples whenever a constant in the source changes. This order stays,
    # and reaches all that is counted below.
    fixed = Gateway()
    fixed.start()
    for seed in range(0, 24, 4):
        fixed.arrive(range(seed, seed + 4))
        fixed.step(40)
        fixed.repeat(seed)
    fixed.teardown()
    assert seen["cached"] and seen["evicted"]
    assert bool(seen["accepted"] and seen["rejected"]) == (architecture != "mamba")
    assert bool(seen["preempted"]) == (N_SLOTS * n_ctx > 2 * (n_cells or N_SLOTS * n_ctx))
    run_state_machine_as_test(
        Gateway, settings=settings(max_examples=5, stateful_step_count=14, phases=[Phase.generate])
    )
