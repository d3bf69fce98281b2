"""Images in the real loop and engine, against llama.cpp's own way of evaluating them."""

import ctypes
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import count
from random import Random

import numpy as np
import pytest

from protocol.launch.engine import EngineError
from protocol.media import Media, MediaSpan, span_ids
from protocol.params import Params
from protocol.results import Failure, Final, Partial, Preempted, Progress
from protocol.tasks import Cancel, Completion, Resume
from protocol.tokens import count as n_tokens
from protocol.tokens import unpack
from tests.engines import CPU_COSTS, GPU_COSTS, Bench, engine_of, spec_of
from tests.projectors import KINDS, picture, seeing_model
from worker.engine.library import llama_cpp, mtmd
from worker.engine.projector import Projector
from worker.kv.encodings import pack_span, unpack_span
from worker.kv.host import host_tier
from worker.media.images import read_image

GREEDY = Params(temperature=0, n_predict=12, ignore_eos=True)
SMALL, WIDE, LARGE = picture(1), picture(2, 72, 24), picture(3, 200, 192)


class Rig:
    def __init__(self, folder, kind, n_slots=3, n_cells=4096, *, capabilities=None, **options):
        self.model, self.path = seeing_model(folder, kind)
        spec = spec_of(self.model, n_slots, min(n_cells, 2048), n_cells, **options)
        self.spec = replace(spec, projector_path=str(self.path))
        self.engine = engine_of(self.spec, **capabilities or {})
        self.projector = Projector(self.spec, self.engine.weights, "", encodes=True)
        self.ids = count(1)

    def bench(self, costs=GPU_COSTS):
        return Bench(self.engine, self.spec, costs, self.projector)

    def task(self, *parts, params=GREEDY, **fields):
        """A part is a file, or a text whose bytes are its tokens."""
        tokens, spans = b"", {}
        for part in parts:
            if isinstance(part, str):
                tokens += np.array([*part.encode()], "<i4").tobytes()
                continue
            digest, numbers = hashlib.sha256(part).digest(), count()
            for piece in self.projector.preprocess(read_image(part), count_only=True).pieces:
                if isinstance(piece, int):
                    span = MediaSpan(n_tokens(tokens), piece, next(numbers))
                    spans.setdefault((part, digest), []).append(span)
                    piece = span_ids(self.projector.info.fingerprint, digest, span.part, piece)
                tokens += piece
        media = tuple(Media(*file, tuple(own)) for file, own in spans.items())
        return Completion(id=next(self.ids), tokens=tokens, params=params, media=media, **fields)


def reply_in(results, task):
    return b"".join(r.tokens for r in results if isinstance(r, Partial) and r.id == task.id)


def cached_in(results):
    return next(r.n_cached for r in results if isinstance(r, Progress))


def by_llama_cpp(rig, *parts):
    """The logits after these parts, from a context and a projector of their own."""
    params = llama_cpp.llama_context_default_params()
    params.n_ctx, params.n_threads, params.n_threads_batch = 2048, 1, 1
    params.type_k = params.type_v = params.flash_attn_type = 0
    model = rig.engine.weights.pointer
    context = llama_cpp.llama_init_from_model(model, params)
    own = mtmd.mtmd_context_params_default()
    own.use_gpu, own.n_threads, own.flash_attn_type = False, 1, 0
    projector = mtmd.mtmd_init_from_file(bytes(rig.path), model, own)
    images = [read_image(part) for part in parts if isinstance(part, bytes)]
    rgb = ctypes.POINTER(ctypes.c_uint8)
    bitmaps = [mtmd.mtmd_bitmap_init(i.width, i.height, ctypes.cast(i.rgb, rgb)) for i in images]
    text = "".join(part if isinstance(part, str) else "<__media__>" for part in parts).encode()
    prompt = mtmd.mtmd_input_text(text=text, text_len=len(text), parse_special=True)
    chunks, end = mtmd.mtmd_input_chunks_init(), llama_cpp.llama_pos()
    files = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
    assert not mtmd.mtmd_tokenize(projector, chunks, prompt, files, len(bitmaps))
    assert not mtmd.mtmd_helper_eval_chunks(projector, context, chunks, 0, 0, 512, True, end)
    return np.array(llama_cpp.llama_get_logits_ith(context, -1)[: rig.engine.vocabulary.size])


@pytest.mark.parametrize("kind", KINDS)
def test_probabilities_are_those_of_llama_cpps_own_helper(tmp_path, kind):
    rig, parts = Rig(tmp_path, kind), ("ABC", WIDE, "DE", LARGE, SMALL, "FG", WIDE, "?")
    task = rig.task(*parts, params=replace(GREEDY, n_probs=8), score_output=True)
    results = rig.bench().run(task, until=Final)
    top = next(r for r in results if isinstance(r, Partial)).scores[0].top
    logits = by_llama_cpp(rig, *parts)
    expected = logits - np.log(np.exp(logits).sum())
    assert [c.logprob for c in top] == pytest.approx(expected[[c.token for c in top]], abs=0.01)


LAYOUTS = {
    "spares": {"capabilities": {"n_spare": 3}},
    "separate": {"unified": False, "n_cells": 3072},
    "simulated GPU": {"gpu": True},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_reply_is_that_of_a_cold_run_whatever_is_cached(tmp_path, kind, layout):
    options = {"n_cells": 1024} | LAYOUTS[layout]
    if kind not in ("tiles", "m-rope"):
        options.pop("capabilities", None)
    rig, random = Rig(tmp_path, kind, **options), Random(0)
    bench, running, queue, replies = rig.bench(), {}, [], {}
    manners = [GREEDY, replace(GREEDY, repeat_penalty=1.3), replace(GREEDY, dry_multiplier=1.0)]
    for _ in range(16):
        parts = [random.choice("ab") * 40, random.choice([SMALL, WIDE, LARGE])]
        parts += random.choice([[], ["x" * 9], ["y" * 40, SMALL], ["y" * 40, SMALL, "z"]])
        queue.append(task := rig.task(*parts, params=random.choice(manners)))
        replies[task] = b""
    n_cached, full = 0, False
    while queue or running:
        free = sorted({*range(3)} - {slot for _, slot in running.values()})
        if queue and free and not (full and running):
            task, id, slot = queue.pop(0), next(rig.ids), random.choice(free)
            running[id] = task, slot
            bench.orders.append(replace(task, id=id, slot=slot, resume=Resume(replies[task])))
        for result in bench.step():
            assert not isinstance(result, Failure), result
            if result.id not in running:
                continue
            task, _ = running[result.id]
            if isinstance(result, Partial):
                replies[task] += result.tokens
            elif isinstance(result, Progress):
                n_cached += result.n_cached > 100 or result.n_cached > n_tokens(task.tokens) / 2
                bench.orders += [Cancel(result.id)] * (random.random() < 0.05)
            else:
                del running[result.id]
                full = isinstance(result, Preempted)
                queue += [] if isinstance(result, Final) or len(replies[task]) == 48 else [task]
    assert n_cached
    cold = rig.bench(CPU_COSTS)
    for task, reply in replies.items():
        alone = replace(task, params=replace(task.params, cache_prompt=False))
        assert unpack(reply) == unpack(reply_in(cold.run(alone, until=Final), alone))
    assert len({*replies.values()}) > 5


def counting_encodes(monkeypatch, before=lambda: None):
    cells, encode = [], Projector.encode

    def counted(*arguments):
        before()
        batch = encode(*arguments)
        cells.extend(len(each.rows) for each in batch)
        return batch

    monkeypatch.setattr(Projector, "encode", counted)
    return cells


def test_an_image_is_encoded_once_for_all_prompts_of_one_salt(tmp_path, monkeypatch):
    rig, cells = Rig(tmp_path, "tiles"), counting_encodes(monkeypatch)
    bench = rig.bench()
    together = [rig.task(f"{slot}:", SMALL, "?", SMALL, slot=slot) for slot in range(3)]
    bench.run(*together, until=Final)
    assert cached_in(bench.run(rig.task("Later:", SMALL), until=Final)) == 0
    assert cells == [16] * 5
    bench.run(rig.task("Later:", SMALL, salt="another"), until=Final)
    assert cells == [16] * 10


def test_streams_go_on_while_an_image_is_encoded_and_a_cancel_stops_that(tmp_path, monkeypatch):
    begun, may_go_on = threading.Event(), threading.Event()
    cells = counting_encodes(monkeypatch, lambda: begun.set() or may_go_on.wait())
    rig = Rig(tmp_path, "tiles")
    bench, seeing = rig.bench(), rig.task("See", SMALL, slot=1)
    try:
        bench.orders.append(seeing)
        while not begun.is_set():
            bench.step()
        assert len(reply_in(bench.run(text := rig.task("Hello"), until=Final), text)) == 48
        bench.orders.append(Cancel(seeing.id))
        bench.step()
    finally:
        may_go_on.set()
    bench.run(rig.task("See", picture(4, 64, 16)), until=Final)
    assert len(cells) == 1 + 3  # one tile of the first, and all of the second


@pytest.mark.parametrize(
    "spoil",
    [
        lambda task: replace(task, media=()),
        lambda task: replace(task, tokens=task.tokens[:-8]),
        lambda task: replace(task, media=(replace(task.media[0], digest=b"other"),)),
        lambda task: replace(task, media=(replace(task.media[0], data=b"not a file"),)),
        lambda task: replace(task, media=(replace(task.media[0], data=WIDE),)),
        lambda task: replace(task, score_prompt=True),
    ],
)
def test_a_task_whose_media_do_not_match_its_tokens_fails_alone(tmp_path, spoil):
    rig = Rig(tmp_path, "tiles")
    bench = rig.bench()
    assert bench.run(spoil(rig.task("See", SMALL)), until=Failure)[-1].bad_input
    bench.run(rig.task("Hello"), until=Final)


def test_a_projector_that_never_answers_ends_the_worker(tmp_path, monkeypatch):
    counting_encodes(monkeypatch, (released := threading.Event()).wait)
    rig = Rig(tmp_path, "tiles", worker_timeout=0.01)
    with pytest.raises(EngineError, match="the projector has not answered"):
        rig.bench().run(rig.task(SMALL), until=Final)
    released.set()


def test_on_shared_cores_the_projector_waits_while_the_loop_decodes(tmp_path):
    rig = Rig(tmp_path, "tiles")
    spec = replace(rig.spec, placement=replace(rig.spec.placement, threads=2))
    sharing, image = Projector(spec, rig.engine.weights, "", encodes=True), read_image(SMALL)
    with ThreadPoolExecutor(1) as thread:
        with sharing.turns.for_loop():
            encoding = thread.submit(sharing.encode, sharing.preprocess(image), [0])
            [alone] = rig.projector.encode(rig.projector.preprocess(image), [0])
            assert not wait([encoding], 0.2).done
        assert encoding.result()[0].rows == pytest.approx(alone.rows, abs=1e-4)


def test_a_span_of_the_first_stored_format_is_read():
    sample = bytes.fromhex(
        "01000000 02000000 03000000 00000000 0000803f 000000c0"
        "00000000 01000000 02000000 00000000 01000000 01000000 01000000 00000000"
    )
    rows, positions, moving, *rest = encoded = unpack_span(memoryview(sample))
    assert (rows.tolist(), positions.tolist()) == ([[1.0, -2.0]], [[0, 1, 2, 0]])
    assert (moving.tolist(), rest, pack_span(encoded)) == ([[1, 1, 1, 0]], [3, False], sample)


def test_a_prefix_in_the_host_tier_is_loaded_across_an_image_of_several_blocks(tmp_path):
    rig = Rig(tmp_path, "m-rope", capabilities={"n_spare": 3})
    with host_tier(2**24) as tier:
        rig.spec, parts = replace(rig.spec, host_tier=tier), ("a" * 100, LARGE, "b" * 200)
        first = rig.bench()
        expected = reply_in(first.run(task := rig.task(*parts), until=Final), task)
        first.rest()
        results = rig.bench().run(task := rig.task(*parts), until=Final)
    assert reply_in(results, task) == expected and cached_in(results) == n_tokens(task.tokens) - 1


def test_a_non_causal_image_must_fit_one_pass(tmp_path):
    with pytest.raises(ValueError, match="--ubatch-size 16"):
        Rig(tmp_path, "non-causal", n_ubatch=8).task(SMALL)
