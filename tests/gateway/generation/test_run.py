"""A run outlives the request that started it, and releases what that held when it is closed."""

import pytest

from gateway.config.settings import ServerSettings
from gateway.generation.body import GenerationBody
from gateway.generation.catalog import ModelConfig, ServedModel
from gateway.generation.generate import Generation, start
from gateway.generation.use import ModelUse
from gateway.http.caller import ANONYMOUS
from gateway.store.usage import Totals
from gateway.telemetry.usage import totals_of_jobs
from protocol.model import VocabularyInfo
from protocol.params import Params
from protocol.tokens import pack
from tests.gateway.pool.scripted import ScriptedPool

VOCABULARY = VocabularyInfo(256, 2, (), 0, 0, -1, "", "", False, False, False, None)
GENERATION = Generation(prompts=[pack([1, 2])], field="prompt", params=Params(n_predict=3))


@pytest.fixture
def scripted():
    return ScriptedPool(1, n_ctx=64, vocabulary=VOCABULARY, defaults=Params())


def n_leases(scripted):
    return scripted.pool.traffic.n_requests


async def start_and_leave(scripted, totals):
    """Start a run, and close the use that started it, as the end of a handler does."""

    def record_usage(_user, jobs):
        totals.add(totals_of_jobs(jobs))

    served = ServedModel("m", scripted.pool, ModelConfig())
    use = ModelUse(served, ANONYMOUS, ServerSettings(), None, 0, record_usage)
    use.lease_model()
    use.admit("")
    run = await start(use, GenerationBody(), GENERATION)
    use.close()
    return use, run


async def test_a_run_goes_on_after_its_use_is_closed(scripted):
    _, run = await start_and_leave(scripted, Totals())
    scripted.finish()
    await run.wait()
    assert [(choice.text, choice.finish_reason) for choice in run.choices] == [("xxx", "length")]
    run.close()


async def test_the_model_stays_leased_until_the_run_is_closed(scripted):
    _, run = await start_and_leave(scripted, Totals())
    assert n_leases(scripted) == 1
    scripted.finish()
    await run.wait()
    assert n_leases(scripted) == 1
    run.close()
    assert n_leases(scripted) == 0


@pytest.mark.parametrize("n_steps", [1, 3], ids=["cancelled", "finished"])
async def test_the_tokens_of_a_run_are_recorded_exactly_once(scripted, n_steps):
    totals = Totals()
    use, run = await start_and_leave(scripted, totals)
    for _ in range(n_steps):
        scripted.workers[0].step()
    assert totals == Totals()
    for owner in (run, run, use):
        owner.close()
        assert (totals.prompt_tokens, totals.generated_tokens) == (2, n_steps)
