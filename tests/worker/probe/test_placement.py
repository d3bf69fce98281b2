"""Which GPUs a model gets, and what leaves them when it is too large."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.launch.facts import LaunchError
from protocol.launch.layout import HOST
from protocol.launch.model import SplitMode
from protocol.launch.values import ALL_LAYERS
from tests.worker.probe.made_up import GIB, arranged, cards, demand, labels, model, workers

FOUR = cards(24, 24, 24, 24)


@pytest.mark.parametrize(
    ("gib", "free", "wanted"),
    [
        (8, (24, 24, 24, 24), ["0", "1", "2", "3"]),
        (8, (24, 12), ["0", "1"]),
        (8, (24, 0.5, 24), ["0", "2"]),
        (8, (24, 7, 7), ["0", "1,2"]),
        (22, (24, 24), ["0,1"]),  # one holds the weights, and no useful context
        (38, (24, 24, 24, 24), ["0,1", "2,3"]),
        (38, (24, 24, 24), ["0,1"]),
        (28, (24, 24, 12, 12), ["0,3", "1,2"]),
        (28, (24, 24, 12), ["0,1"]),
        (60, (24, 24, 24, 24), ["0,1,2"]),
        (120, (24, 24, 24, 24), ["0,1,2,3"]),
    ],
)
def test_a_worker_takes_the_fewest_gpus_that_hold_the_model(gib, free, wanted):
    layouts = workers(cards(*free), model(gib))
    assert labels(layouts) == wanted
    assert [layout.offload.spills for layout in layouts] == [gib > sum(free)] * len(wanted)


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({"gpus_per_worker": 2}, ["0,1", "2,3"]),
        ({"gpus_per_worker": 3}, ["0,1,2"]),
        ({"tensor_split": (3.0, 1.0)}, ["0,1", "2,3"]),
        ({"devices": ("CUDA3", "cuda1")}, ["3,1"]),
        ({"gpus": (0, 2)}, ["0", "2"]),
        ({"gpus": (1,), "workers": 2}, ["1", "1"]),
        ({"workers": 1}, ["0"]),
        ({"workers": 1, "gpus_per_worker": 2}, ["0,1"]),
        ({"workers": 5}, ["0", "1", "2", "3", "0"]),
        ({"devices": ("none",)}, [""]),
        ({"split_mode": SplitMode.NONE, "main_gpu": 2}, ["2"]),
        ({"n_gpu_layers": 0}, [""]),
        ({"n_ctx": 131072}, ["0,1", "2,3"]),
        ({"tensor_overrides": (("ffn", "CUDA1"),)}, ["0,1", "2,3"]),
    ],
)
def test_flags_choose_and_group_the_gpus(flags, wanted):
    assert labels(workers(FOUR, **flags)) == wanted


@pytest.mark.parametrize(
    "flags", [{"gpus_per_worker": 1}, {"workers": 2}, {"split_mode": SplitMode.NONE}]
)
def test_flags_win_over_a_better_group(flags):
    layouts = workers(cards(24, 24), model(38), **flags)
    assert (labels(layouts), [each.offload.spills for each in layouts]) == (["0", "1"], [True] * 2)


def test_a_given_split_and_given_layers_are_kept():
    [layout] = workers(cards(24, 24), tensor_split=(3.0, 1.0), n_gpu_layers=20)
    assert (layout.offload.shares, layout.offload.n_layers) == ((3.0, 1.0), 20)


def test_an_integrated_gpu_works_only_alone_or_by_name():
    small, large = cards(60, 24)
    gpus = [replace(small, integrated=True), large]
    assert labels(workers(gpus)) == ["1"]
    assert labels(workers(gpus[:1])) == labels(workers(gpus, gpus=(0,))) == ["0"]


def test_a_bad_gpu_is_named_and_passed_over():
    gpus = [replace(FOUR[0], free=0, error="fell off the bus"), *FOUR[1:3]]
    arrangement = arranged(gpus, demand(gpus_per_worker=2))
    assert labels(arrangement.workers[0]) == ["1,2"]
    assert "CUDA0 is not usable: fell off the bus" in arrangement.warnings
    with pytest.raises(LaunchError, match=r"no GPU is usable \(CUDA0: fell off the bus\)"):
        workers(gpus[:1])


def test_a_gpu_that_stays_idle_is_named():
    assert "no further worker fits on CUDA2" in str(arranged(FOUR[:3], demand(model(38))).warnings)


@pytest.mark.parametrize(
    ("gpus", "flags", "words"),
    [
        (FOUR, {"devices": ("CUDA7",)}, "CUDA7.*offers CUDA0, CUDA1"),
        (FOUR, {"draft_model": "d", "draft_devices": ("CUDA7",)}, "--device-draft names CUDA7"),
        (FOUR, {"gpus": (4,)}, "--gpus names number 4"),
        (FOUR, {"gpus_per_worker": 5}, "needs 5 GPUs"),
        (FOUR, {"gpus_per_worker": 2, "tensor_split": (1.0, 1.0, 1.0)}, "3 shares"),
        (FOUR, {"split_mode": SplitMode.NONE, "main_gpu": 7}, "--main-gpu names number 7"),
        ([], {"devices": ("CUDA0",)}, "no GPU"),
        ([], {"gpus_per_worker": 2}, "no GPU"),
    ],
)
def test_a_gpu_that_is_not_there_is_an_error(gpus, flags, words):
    with pytest.raises(LaunchError, match=words):
        workers(gpus, **flags)


@pytest.mark.parametrize("layers", [99, ALL_LAYERS])
def test_asking_for_layers_on_a_machine_with_no_gpu_is_not_passed_over(layers):
    assert "no GPU was found" in str(arranged([], demand(n_gpu_layers=layers)).warnings)


def test_experts_leave_before_layers_do():
    arrangement = arranged(cards(24), demand(model(60, experts=True)))
    [[layout]] = arrangement.workers
    assert (layout.offload.n_layers, layout.usage[HOST].cache) == (-1, 0)
    assert layout.usage["CUDA0"].weights > 21.5 * GIB
    assert "some of its experts run on the CPU" in str(arrangement.warnings)
    [layout] = workers(cards(12), model(60, experts=True))
    assert (layout.offload.experts_on_cpu, 0 < layout.offload.n_layers < 32) == (True, True)


def test_what_the_flags_keep_on_the_cpu_takes_no_room_on_the_gpu():
    [layout] = workers(cards(24), model(60, experts=True), cpu_moe=True)
    assert (layout.offload.spills, layout.sizes.n_ctx > 50_000) == (False, True)
    assert workers(cards(10), kv_offload=False)[0].sizes.n_ctx == 131072


def test_a_draft_model_lies_on_its_workers_first_gpu_or_where_it_is_told():
    def drafts_on(**flags):
        layouts = workers(FOUR, model(38), draft_model="d", **flags)
        return [[gpu.name for gpu in layout.draft_gpus] for layout in layouts]

    assert drafts_on() == [["CUDA0"], ["CUDA2"]]
    assert drafts_on(devices=("CUDA0", "CUDA1"), draft_devices=("CUDA3",)) == [["CUDA3"]]
    assert drafts_on(draft_devices=("none",)) == drafts_on(draft_gpu_layers=0) == [[], []]


def test_models_that_share_a_card_share_what_is_left():
    (first,), (second,) = arranged(cards(40), demand(), demand(model(9))).workers
    assert 70_000 < first.sizes.n_ctx == pytest.approx(second.sizes.n_ctx, rel=0.02)


def test_a_model_that_spills_leaves_a_small_one_its_room():
    (large,), (small,) = arranged(cards(24), demand(model(60)), demand(model(1))).workers
    assert (large.offload.spills, small.offload.spills) == (True, False)


def test_a_refusal_gives_the_bytes_and_flags_that_work():
    with pytest.raises(LaunchError) as refusal:
        workers(cards(24), n_ctx=131072, n_gpu_layers=99)
    assert str(refusal.value) == (
        "model.gguf does not fit; too little GPU memory: with 4 slot(s) and 131072 tokens, a worker"
        " needs 24,804 MiB on CUDA0, which has 24,576 MiB free. It fits with -c 121088 or"
        " -ctk q8_0 -ctv q8_0 or -ngl auto or -ngl 0. --fit off tries to load it as it is."
    )
    assert workers(cards(24), n_ctx=131072, n_gpu_layers=99, refuses_misfits=False)


def test_what_the_flags_demand_may_use_the_margin():
    arrangement = arranged(cards(24.5), demand(n_ctx=131072, n_gpu_layers=99))
    assert "the flags leave 284 MiB on CUDA0: it may run out" in arrangement.warnings


def test_weights_are_read_from_disk_only_by_the_users_choice():
    with pytest.raises(LaunchError, match=r"too little memory.*of RAM beside.*16,384 MiB are free"):
        workers(cards(24), model(60), ram=16)
    for gpus, flags in (([], {}), (cards(24), {"n_gpu_layers": 8})):
        assert "memory is tight" in str(arranged(gpus, demand(model(60), **flags), ram=16).warnings)


@settings(max_examples=150)
@given(
    free=st.lists(st.floats(0, 90), min_size=1, max_size=6),
    models=st.lists(st.tuples(st.integers(1, 200), st.booleans()), min_size=1, max_size=3),
    n_workers=st.integers(0, 3),
    n_slots=st.sampled_from([-1, 1, 16]),
    kv_rows=st.booleans(),
)
def test_whatever_is_placed_leaves_each_workers_margin(free, models, n_workers, n_slots, kv_rows):
    gpus = cards(*free, kv_rows=kv_rows)
    demands = [demand(model(*each), workers=n_workers, n_slots=n_slots) for each in models]
    try:
        arrangement = arranged(gpus, *demands, ram=2000)
    except LaunchError as error:
        assert "too little GPU memory" in str(error)
        return
    layouts = [layout for own in arrangement.workers for layout in own]
    for gpu in gpus:
        used = [layout.usage[gpu.name].own for layout in layouts if gpu in layout.gpus]
        left = gpu.free - sum(used)
        assert dict(arrangement.left)[gpu.name] == left >= 0
        assert left >= GIB * len(used) or f"on {gpu.name}: it may" in str(arrangement.warnings)
    for own in arrangement.workers:
        assert len({layout.sizes.n_ctx for layout in own}) == 1
        assert len(own) == (n_workers or len(own))


def test_an_integrated_gpu_shares_the_hosts_memory():
    arrangement = arranged(cards(100, integrated=True), demand(), ram=100)
    [[layout]], left = arrangement.workers, dict(arrangement.left)
    assert left[HOST] < 100 * GIB - layout.usage["CUDA0"].own < 60 * GIB
    assert left[HOST] > 30 * GIB
    carved_out = arranged(cards(96, integrated=True), demand(model(60)), ram=16)
    assert dict(carved_out.left)[HOST] > 15 * GIB


def test_copies_of_a_small_model_do_not_push_a_large_one_off_the_gpus():
    small, large = arranged(FOUR[:3], demand(model(14)), demand(model(38))).workers
    assert (labels(small), labels(large), large[0].offload.spills) == (["0"], ["1,2"], False)


def test_there_are_no_more_copies_than_the_ram_holds():
    assert labels(workers(FOUR, kv_offload=False, n_ctx=131072, ram=40)) == ["0", "1"]


def test_a_gpu_with_no_share_gets_nothing():
    for free in (0.5, 24):
        [layout] = workers(cards(24, free), model(38), tensor_split=(1.0, 0.0))
        assert (layout.offload.spills, layout.usage["CUDA1"].weights) == (True, 0)


def test_the_split_modes_are_placed_as_llama_cpp_runs_them():
    pair = {"devices": ("CUDA0", "CUDA1"), "main_gpu": 1}
    assert labels(workers(cards(24, 24), model(38), split_mode=SplitMode.NONE, **pair)) == ["1"]
    [layout] = workers(cards(24, 12), split_mode=SplitMode.TENSOR, **pair)
    assert (layout.offload.shares, layout.usage["CUDA1"].own <= 11 * GIB) == ((1, 1), True)
