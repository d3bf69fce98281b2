"""Which model takes a hello from another host, in orders that real processes cannot be held to."""

from gateway.pool.admission import QueueLimits
from gateway.pool.pool import Pool
from protocol.messages import TOKENIZER, Hello, Refusal, State, Status
from protocol.model import Adapter, Pooling, Purpose
from tests.gateway.pool.scripted import ScriptedPool, model_info


class Process:
    remote = True

    def __init__(self, pool, name, launcher, *, tokenizes=False, **given):
        info = model_info(n_batch=64, **given)
        status = Status(name, TOKENIZER if tokenizes else 0, "host", "CPU", State.READY)
        self._hello = Hello(
            status, info.fingerprint, None if tokenizes else info, launcher=launcher
        )
        self._pool, self.refusal = pool, ""
        self.dial()

    def dial(self):
        self.connected = True
        self._pool.receive(self, self._hello)

    def send(self, message):
        if isinstance(message, Refusal):
            self.refusal = message.reason
        return self.connected


def open_pool():
    return Pool([], QueueLimits(1, 1), 1)


def test_a_tokenizer_that_comes_first_goes_to_its_own_workers_model():
    pool = open_pool()
    Process(pool, "plain", "one")
    tokenizer = Process(pool, "tuned", "two", tokenizes=True)
    Process(pool, "tuned", "two", adapters=(Adapter("a.gguf", 1.0, "a"),))
    tokenizer.dial()
    assert [model.tokenizer.peers for model in pool.models.values()] == [[], [tokenizer]]


def test_a_refused_hosts_tokenizer_is_never_asked():
    pool = open_pool()
    Process(pool, "m", "one")
    assert "other weights" in Process(pool, "m", "two", fingerprint="other").refusal
    Process(pool, "m", "two", tokenizes=True, fingerprint="other")
    assert not pool.models["m"].tokenizer.peers


def test_a_host_whose_name_was_taken_over_cannot_bring_its_weights_back():
    pool = open_pool()
    old = [Process(pool, "m", "one") for _ in range(2)]
    for worker in old:
        worker.connected = False
    assert not Process(pool, "m", "two", fingerprint="other").refusal
    old[1].dial()
    assert "other weights" in old[1].refusal


def test_one_file_is_another_model_for_another_purpose_or_pooling():
    pool = open_pool()
    Process(pool, "chat", "one")
    Process(pool, "mean", "two", purpose=Purpose.EMBEDDING, pooling=Pooling.MEAN)
    last = Process(pool, "mean", "three", purpose=Purpose.EMBEDDING, pooling=Pooling.LAST)
    assert list(pool.models) == ["chat", "mean"]
    assert "another pooling" in last.refusal


def test_a_host_that_names_no_launcher_is_told_to_upgrade():
    assert "upgrade slotpool" in Process(open_pool(), "m", "").refusal


def test_a_host_of_the_last_release_has_no_digest_and_joins_by_its_fingerprint():
    pool = open_pool()
    Process(pool, "m", "one", digest="first")
    assert not Process(pool, "m", "two").refusal
    assert len({worker.fingerprint for worker in pool.models["m"].workers}) == 1
    assert "other weights" in Process(pool, "m", "three", digest="second").refusal


def test_a_host_that_names_an_adapter_otherwise_is_refused():
    pool = open_pool()
    Process(pool, "m", "one", adapters=(Adapter("a.gguf", 0.0, "a", "sql"),))
    unnamed = Process(pool, "m", "two", adapters=(Adapter("a.gguf", 0.0, "a"),))
    assert "other names for its LoRA adapters" in unnamed.refusal


def test_a_waiting_request_does_not_get_the_adapter_that_has_taken_its_id():
    scripted = ScriptedPool(1, adapters=(Adapter("a.gguf", 0.0, "a", "sql"),))
    [worker] = scripted.workers
    worker.die(expected=True)
    request = scripted.submit(scales=(1.0,))
    worker.join(adapters=(Adapter("b.gguf", 0.0, "b", "law"),))
    assert "adapters changed" in str(request.error)
    assert not worker.tasks
