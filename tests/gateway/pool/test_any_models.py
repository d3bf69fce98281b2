"""The real pool and launcher over scripted processes, as models load, leave and are edited.

Under any order of events no request is lost, no device is overcommitted, and none starves.
"""

import asyncio
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from gateway.config.policy import HostPolicy
from gateway.control.launcher import deployment, launcher
from gateway.control.launcher.ledger import MemoryLedger
from gateway.control.launcher.listed import ListedModel
from gateway.control.launcher.probes import FetchedFiles
from gateway.pool.admission import QueueLimits
from gateway.pool.pool import Pool
from protocol.launch.facts import Gpu, LaunchError
from protocol.launch.model import ModelSettings
from protocol.messages import State, Status
from protocol.params import Params
from protocol.tasks import Completion
from protocol.tokens import pack, unpack
from tests.gateway.pool.scripted import NOBODY, ScriptedWorker

ROOMS = {"A": 10, "B": 10}
PLACES = {
    "small": [{"A": 4}, {"B": 4}],
    "other": [{"A": 5}, {"B": 5}],
    "card": [{"A": 9}, {"B": 9}],
    "big": [{"A": 8, "B": 8}],
}
NAME = st.sampled_from(list(PLACES))
WAIT, DRAIN, LOAD, TICK = 12, 10**6, 1, 0.5


class ScriptedListing(ListedModel):
    async def fetch_files(self):
        return FetchedFiles(None, ())


class ScriptedProcesses:
    """A load and an unload each take a second, and hold their memory meanwhile."""

    n_slots = 2
    has_other_files = has_overwritten_files = has_lost_a_file = False

    def __init__(self, world, settings):
        self.world, self.settings, self.name = world, settings, settings.name
        self.workers = {}

    async def start(self, places):
        await self.add_worker(*places)

    async def add_worker(self, place):
        world, pool = self.world, self.world.pool.models[self.name]
        assert (self.name, place) not in world.held
        world.held.add((self.name, place))
        world.loads.append(self.name)
        await world.after(LOAD)
        if self.name in world.broken:
            raise LaunchError("broken")
        worker = self.workers[place] = ScriptedWorker(pool)
        worker.join()
        world.workers.append(worker)

    async def retire_workers(self, places):
        for worker in filter(None, (self.workers.pop(place, None) for place in places)):
            self.world.workers.remove(worker)
            worker.pool.update(worker.member, Status("m", 0, "", "", State.STOPPED))
            worker.die(expected=True)
        await self.world.after(LOAD)
        self.world.held -= {(self.name, place) for place in places}

    async def stop(self):
        assert not self.workers

    def label(self, places):
        return str(places)

    def request_spares(self):
        pass

    def close_files(self):
        assert not self.workers


class ScriptedResources:
    def __init__(self, world, policy):
        self.world, self.policy = world, policy
        self.ledger = MemoryLedger(0, [Gpu(name, free=n) for name, n in ROOMS.items()])

    def set_policy(self, policy):
        self.policy = policy

    async def prepare(self, models):
        pass

    async def allocate(self, newcomers, everyone):
        pass

    async def measure(self, newcomers, everyone):
        [own] = newcomers
        own.measured = own.listed
        if own.name == "big":
            await self.world.after(LOAD)
        own.processes, own.places = (
            ScriptedProcesses(self.world, own.listed.settings),
            PLACES[own.name],
        )


@dataclass(eq=False)
class Client:
    name: str
    n_predict: int
    progressed_at: float
    opened: ExitStack = field(default_factory=ExitStack)
    lease: object = None
    request: object = None
    tokens: list = field(default_factory=list)


class AnyModels(RuleBasedStateMachine):
    @initialize(most=st.integers(0, 3))
    def begin(self, most, queue_timeout=10**6):
        self.now, self.alarms, self.loop = 1.0, [], asyncio.new_event_loop()
        self.held, self.broken, self.workers, self.clients = set(), set(), [], []
        self.loads = []
        self.policy, self.versions = HostPolicy(most, WAIT), dict.fromkeys(PLACES, 1)
        self.patches, clock = ExitStack(), SimpleNamespace(monotonic=lambda: self.now)
        for owner, name, value in [
            (launcher, "time", clock),
            (deployment, "time", clock),
            (launcher, "Resources", lambda _, policy: ScriptedResources(self, policy)),
        ]:
            self.patches.enter_context(patch.object(owner, name, value))
        self.admission = QueueLimits(100, queue_timeout)
        self.pool = Pool(PLACES, self.admission, DRAIN, clock=clock.monotonic)
        self.launcher = launcher.Launcher(self.listed(), None, self.pool, False, self.policy)
        self.tasks = [self.loop.create_task(f()) for f in (self.launcher.run, self.launcher.start)]
        self.spin()

    def listed(self):
        pairs = self.versions.items()
        return [ScriptedListing(ModelSettings(aliases=(name,), n_ctx=n)) for name, n in pairs if n]

    async def after(self, seconds):
        self.alarms.append((self.now + seconds, alarm := asyncio.Event()))
        await alarm.wait()

    def spin(self):
        async def turns():
            for _ in range(12):
                await asyncio.sleep(0)

        self.launcher.wake()
        self.loop.run_until_complete(turns())
        for task in self.tasks:
            assert not (task.done() and task.result())
        self.no_device_is_overcommitted()

    @rule(name=NAME, n_predict=st.sampled_from([1, 5, 60]), n=st.integers(1, 4))
    def ask(self, name, n_predict, n):
        for _ in range(n if self.versions[name] else 0):
            self.clients.append(client := Client(name, n_predict, self.now))
            client.lease = client.opened.enter_context(self.pool.models[name].lease())
        self.spin()

    @rule(n=st.integers(0, 20))
    def leave(self, n):
        if self.clients:
            self.clients.pop(n % len(self.clients)).opened.close()

    @rule(name=NAME, loads=st.booleans())
    def order(self, name, loads):
        if self.versions[name]:
            (self.launcher.load if loads else self.launcher.unload)(name)
            self.spin()

    @rule(name=NAME, version=st.integers(0, 2))
    def edit(self, name, version):
        """Version 0 removes the model."""
        self.versions[name] = version
        models = self.listed()
        self.pool.configure([model.settings.name for model in models], self.admission, DRAIN)
        self.launcher.configure(models, self.policy)
        self.tasks.append(self.loop.create_task(self.launcher.reload(everything=False)))
        self.spin()

    @rule(name=NAME)
    def break_or_mend(self, name):
        if not any(client.request for client in self.clients if client.name == name):
            self.broken ^= {name}

    @rule(n_ticks=st.sampled_from([1, 4, 30]))
    def wait(self, n_ticks):
        for _ in range(n_ticks):
            self.now += TICK
            for at, alarm in self.alarms:
                if at <= self.now:
                    alarm.set()
            self.alarms = [each for each in self.alarms if each[0] > self.now]
            self.spin()
            for pool in self.pool.models.values():
                pool.tick(TICK)
            for worker in list(self.workers):
                worker.step()
            for client in list(self.clients):
                self.follow(client)
            self.none_starves()

    def follow(self, client):
        if client.lease.error:
            assert any(words in str(client.lease.error) for words in ("broken", "no longer"))
            self.end(client)
        elif client.request:
            for news in client.request.take():
                client.tokens += unpack(news.tokens)
            if client.request.finished:
                assert client.tokens == list(range(client.n_predict))
                self.end(client)
        elif client.lease.answered.is_set():
            pool, params = self.pool.models[client.name], Params(n_predict=client.n_predict)
            ticket = client.opened.enter_context(pool.admit(NOBODY))
            tasks = [Completion(tokens=pack([1]), params=params)]
            client.request = client.opened.enter_context(pool.submit(ticket, tasks))
            self.broken.discard(client.name)

    def end(self, client):
        self.clients.remove(client)
        client.opened.close()

    def none_starves(self):
        """Each model before it may take a load, an unload and its shortest turn."""
        patience = WAIT + len(PLACES) * (2 * LOAD + WAIT / 10 + 2 * TICK)
        serving = {worker.pool.name for worker in self.workers}
        for client in self.clients:
            if client.name in serving:
                client.progressed_at = self.now
            assert self.now - client.progressed_at <= patience

    @invariant()
    def no_device_is_overcommitted(self):
        taken = sum((Counter(PLACES[name][place]) for name, place in self.held), Counter())
        assert all(n <= ROOMS[device] for device, n in taken.items())
        assert len({name for name, _ in self.held}) <= (self.policy.max_models or len(PLACES))

    def teardown(self):
        if not hasattr(self, "loop"):
            return
        try:
            for _ in range(200):
                self.wait(30 if self.clients else 0)
            assert self.clients == []
        finally:
            for task in (tasks := asyncio.all_tasks(self.loop)):
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))
            self.loop.close()
            self.patches.close()


TestAnyModels = AnyModels.TestCase
TestAnyModels.settings = settings(max_examples=40, stateful_step_count=30)


@pytest.fixture
def world():
    yield (world := AnyModels())
    world.teardown()


def test_each_waiting_model_is_loaded_once_and_in_turn(world):
    world.begin(most=1)
    for name in ("big", "small", "other"):  # the first is still being measured
        world.ask(name, n_predict=1, n=2)
        world.wait(1)
    world.wait(30)
    assert (world.clients, world.loads) == ([], ["big", "small", "other"])


def test_a_paused_reply_outlasts_the_queues_timeout(world):
    world.begin(most=1, queue_timeout=WAIT)
    world.ask("small", n_predict=60, n=1)
    world.wait(4)
    world.order("other", loads=True)
    world.wait(WAIT)
    world.ask("other", n_predict=60, n=1)
    world.wait(200)
    assert (world.clients, world.loads[:3]) == ([], ["small", "other", "small"])


def test_a_launcher_that_has_news_can_still_be_cancelled(world):
    world.begin(most=1)
    world.launcher.wake()
    world.loop.call_soon((running := world.tasks.pop(0)).cancel)
    world.spin()
    assert running.cancelled()


def test_an_unload_that_meets_the_end_of_the_load_leaves_nothing_running(world):
    world.begin(most=1)
    world.order("small", loads=True)
    world.wait(1)
    world.launcher.unload("small")
    for _, alarm in world.alarms:
        world.loop.call_soon(world.loop.call_soon, alarm.set)
    world.wait(8)
    assert (world.loads, world.held) == (["small"], set())


def test_the_log_says_why_a_model_is_unloaded(world, caplog):
    caplog.set_level("INFO", "slotpool")
    world.begin(most=1)
    for name in ("small", "other"):
        world.order(name, loads=True)
        world.wait(12)
    world.order("other", loads=False)
    assert [line for line in caplog.messages if line.startswith("unloading")] == [
        "unloading small from [0]: other needs its place within --models-max",
        "unloading other from [0]: a client has asked for that",
    ]


@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.parametrize("is_removed", [False, True])
def test_a_reply_has_its_drain_time_even_if_its_model_is_evicted(world, is_removed, is_paused):
    world.begin(most=1)
    world.ask("small", n_predict=60, n=1)
    world.wait(4)
    world.ask("other", n_predict=5, n=1)
    world.wait(2 * WAIT + 4 if is_paused else 1)
    if is_removed:
        world.edit("small", version=0)
    else:
        world.order("small", loads=False)
    world.wait(200)
    assert (world.clients, world.loads, world.held) == ([], ["small", "other", "small"], set())


def test_a_model_that_loads_only_to_finish_its_replies_keeps_no_other_waiting(world):
    world.begin(most=1)
    world.ask("big", n_predict=60, n=4)
    world.wait(8)
    world.order("big", loads=False)
    for name in ("big", "other"):
        world.ask(name, n_predict=1, n=1)
        world.wait(1)
    world.wait(2 * WAIT + 8)
    assert world.loads[:2] == ["big", "other"]
