"""What llm-d's endpoint picker reads from the totals of several models."""

from gateway.pool.shares import Tenant
from gateway.telemetry.exposition import scrape_load
from protocol.costs import Costs
from protocol.messages import TierUse
from protocol.model import Adapter, Purpose
from protocol.model_status import ModelStatus
from protocol.results import Tier
from tests import picker
from tests.gateway.pool.scripted import ScriptedPool

ADAPTERS = (
    Adapter("style.gguf", 1.0),
    Adapter("sql.gguf", 0.0, name="sql"),
    Adapter("law.gguf", 0.0, name='a "law" \\ é'),
)
LAW = ADAPTERS[2].name


def model(n_workers=1, **info):
    """A model whose workers have two slots and 1,024 cells each."""
    return ScriptedPool(n_workers, n_ctx_total=1024, n_batch=512, **info)


def read(*models, shown=frozenset()):
    return picker.parse(scrape_load([each.pool for each in models], shown))


def with_tiers(scripted, token_bytes=100, **capacities):
    for worker in scripted.pool.workers:
        worker.costs = Costs(((1, 1.0),), token_bytes=token_bytes)
        shared = [TierUse(Tier(name), 0, size) for name, size in capacities.items()]
        worker.tiers = (TierUse(Tier.DEVICE, 0, 1024 * token_bytes), *shared)
    return scripted


def test_a_server_with_no_model_has_every_gauge_at_zero():
    assert read() == picker.Load(waiting=0, running=0, kv_usage=0, cache_tokens=0)


def test_a_swamped_model_shows_behind_an_idle_one():
    idle, swamped = model(), model()
    for _ in range(7):
        swamped.submit()
    swamped.pool.workers[0].cached = (256, 256)
    load = read(idle, swamped)
    assert (load.waiting, load.running, load.kv_usage) == (5, 2, 0.25)


def test_a_request_that_waits_for_a_load_counts_until_it_leaves():
    loaded, unloaded = model(), model(n_workers=0)
    unloaded.pool.load_queue.set_status(ModelStatus.UNLOADED, "")
    with unloaded.pool.lease(), unloaded.pool.lease():
        assert read(loaded, unloaded).waiting == 2
    assert read(loaded, unloaded).waiting == 0


def test_a_batch_is_no_load_as_it_gives_way():
    base = model(adapters=ADAPTERS)
    base.submit(scales=(1, 1, 0), tenant=Tenant(is_batch=True))
    base.pool.workers[0].cached = (256, 0)
    assert base.pool.n_batch_tasks == 1
    load = read(base, shown={"sql"})
    assert (load.running, load.kv_usage, load.running_adapters) == (0, 0, set())


def test_the_cache_is_as_large_as_its_largest_tier():
    assert read(with_tiers(model(2))).cache_tokens == 2048
    assert read(with_tiers(model(2), host=6400)).cache_tokens == 2048
    assert read(with_tiers(model(2), host=640_000)).cache_tokens == 6400
    assert read(with_tiers(model(2), host=640_000, disk=1_280_000)).cache_tokens == 12800
    assert read(with_tiers(model(2), token_bytes=0, host=640_000)).cache_tokens == 2048


def test_models_divide_a_shared_tier_and_an_embedding_model_takes_none():
    small = with_tiers(model(), token_bytes=50, host=1_280_000)
    large = with_tiers(model(), token_bytes=100, host=1_280_000)
    embedding = with_tiers(model(purpose=Purpose.EMBEDDING), token_bytes=1, host=1_280_000)
    assert read(small, large, embedding).cache_tokens == 12800 + 6400


def test_the_cache_has_no_size_until_its_tiers_are_known():
    assert read(model()).cache_tokens == 0  # the picker keeps the first size, or else its default


def test_an_adapter_is_listed_as_running_or_else_as_waiting():
    base = model(adapters=ADAPTERS)
    shown = {"sql", LAW}
    assert read(base, shown=shown).running_adapters == set()
    for scales in (1, 1, 0), (1, 0, 0), (1, 1, 0), (1, 0, 1):
        base.submit(scales=scales)
    load = read(base, shown=shown)
    assert (load.max_adapters, load.running_adapters, load.waiting_adapters) == (1, {"sql"}, {LAW})


def test_an_adapter_that_is_not_shown_is_not_named():
    base = model(adapters=ADAPTERS)
    base.submit(scales=(1, 1, 0))
    base.submit(scales=(1, 0, 1))
    assert read(base, shown={"sql"}).running_adapters == {"sql"}
    assert b"lora" not in scrape_load([base.pool], frozenset())
