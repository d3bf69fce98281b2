from types import SimpleNamespace

import pytest

from protocol.results import Cancelled, Partial
from worker.slots import outbox
from worker.slots.outbox import Outbox
from worker.slots.slot import Phase, Slot


class Stream:
    def __init__(self, scored=False):
        self.task, self.text = SimpleNamespace(score_output=scored), ""

    def report(self):
        text, self.text = self.text, ""
        return [Partial(1, b"", text)]


class Worker:
    """An outbox with its own clock, and a link that notes how each frame left."""

    def __init__(self, monkeypatch, interval, slots=()):
        self.now, self.frames = 0.0, []
        monkeypatch.setattr(outbox, "time", SimpleNamespace(monotonic=lambda: self.now))
        link = SimpleNamespace(
            send=lambda frame: self.frames.append(("now", frame)),
            hold=lambda frame: self.frames.append(("later", frame)),
            flush=lambda: None,
        )
        self.outbox = Outbox(link, slots, tuple, interval)

    def steps(self, stream, text, seconds=0.015):
        for letter in text:
            self.now += seconds
            self.outbox.decoded(1, seconds)
            stream.text += letter
            self.outbox.gather(stream)
            self.outbox.end_step(seconds)
        return [(when, frame.results[0].text) for when, frame in self.frames]


def test_quick_steps_share_a_frame_that_counts_them_all(monkeypatch):
    worker = Worker(monkeypatch, 0.04)
    assert worker.steps(Stream(), "abcdefg") == [("later", "abc"), ("later", "def")]
    _, frame = worker.frames[1]
    assert (frame.n_steps, frame.n_tokens, frame.seconds) == (3, 3, pytest.approx(0.045))


@pytest.mark.parametrize(
    ("interval", "seconds", "scored"), [(0, 0.015, False), (1, 0.2, False), (1, 0.015, True)]
)
def test_tokens_leave_at_once_with_no_interval_after_a_slow_step_or_with_scores(
    monkeypatch, interval, seconds, scored
):
    frames = Worker(monkeypatch, interval).steps(Stream(scored), "ab", seconds)
    assert frames == [("now", "a"), ("now", "b")]


def test_tokens_never_wait_through_a_prefill(monkeypatch):
    worker = Worker(monkeypatch, 0.04, [Slot(0, 0, phase=Phase.PREFILL)])
    assert worker.steps(Stream(), "ab") == [("now", "a"), ("now", "b")]


def test_gathered_tokens_leave_before_their_tasks_end_and_take_the_others_along(monkeypatch):
    worker, ending, other = Worker(monkeypatch, 1), Stream(), Stream()
    assert worker.steps(other, "xy") == worker.steps(ending, "ab") == []
    worker.outbox.collect(ending)
    worker.outbox.add(Cancelled(1))
    worker.outbox.end_step(0.015)
    [(when, frame)] = worker.frames
    assert when == "now"
    assert frame.results == (Partial(1, b"", "ab"), Cancelled(1), Partial(1, b"", "xy"))
