from gateway.pool.pressure import Pressure
from protocol.messages import SetStreamInterval
from tests.gateway.pool.scripted import ScriptedPool


def intervals(events_a_second, step_seconds=0.01, capacity=10_000):
    """Of a gateway whose work is in line with the events that it writes."""
    pressure, cpu_seconds, chosen = Pressure(0, 0), 0.0, []
    for second, offered in enumerate(events_a_second, 1):
        cpu_seconds += min(
            offered * step_seconds / max(pressure.interval, step_seconds) / capacity, 1
        )
        pressure.observe(second, cpu_seconds)
        chosen.append(pressure.interval)
    return chosen


def test_tokens_gather_only_while_the_gateway_is_the_limit_and_the_interval_settles():
    chosen = intervals([5000] * 5 + [30_000] * 20 + [1000] * 10)
    assert set(chosen[:5]) == {0}
    assert len(set(chosen[15:25])) == 1
    assert chosen[24] >= 0.03
    assert chosen[-1] == 0


def test_a_worker_is_told_of_the_interval_only_when_it_changes():
    scripted, sent = ScriptedPool(1), []
    scripted.workers[0].send = sent.append
    for seconds in (0.0, 0.02, 0.02, 0.0):
        scripted.pool.workers.set_stream_interval(seconds)
    assert sent == [SetStreamInterval(0.02), SetStreamInterval(0.0)]
