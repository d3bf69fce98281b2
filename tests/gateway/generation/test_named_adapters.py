"""Which model a name means, and which scales its tasks get, when adapters have names."""

import pytest

from gateway.generation.adapters import AdapterScale, resolve_scales
from gateway.generation.catalog import Catalog, ModelConfig
from gateway.http.caller import ANONYMOUS, Caller
from gateway.http.errors import ApiError
from gateway.pool.admission import QueueLimits
from gateway.pool.pool import Pool
from protocol.model import Adapter, Purpose
from protocol.params import Params
from tests.gateway.pool.scripted import model_info

STYLE = Adapter("style.gguf", 0.5)
SQL = Adapter("sql.gguf", 0.0, name="sql")
LAW = Adapter("law.gguf", 0.0, name="law")


class Served:
    """A catalog with the one model `base`."""

    def __init__(self, *adapters, aliases=()):
        self.pool = Pool(["base"], QueueLimits(10, 10), 1)
        self._aliases = aliases
        self.catalog = Catalog(self.pool, *self._configuration(adapters))
        self.load(*adapters)

    def _configuration(self, adapters):
        named = tuple(adapter for adapter in adapters if adapter.name)
        config = ModelConfig(
            aliases=self._aliases, named_adapters=named, purpose=Purpose.COMPLETION
        )
        return {"base": config}, ModelConfig(), {"base": "base"}

    def configure(self, *adapters):
        self.catalog.configure(*self._configuration(adapters))

    def load(self, *adapters):
        self.pool.models["base"].workers.info = model_info(adapters=adapters, defaults=Params())

    def find(self, name, caller=ANONYMOUS):
        return self.catalog.find(caller, name)

    def scales(self, name, asked=None):
        if asked is not None:
            asked = [AdapterScale(id=id, scale=scale) for id, scale in asked.items()]
        return resolve_scales(asked, self.find(name))


def refusal(function, *arguments):
    with pytest.raises(ApiError) as caught:
        function(*arguments)
    return caught.value


def test_a_name_adds_its_adapter_alone_to_the_bases_scales():
    served = Served(STYLE, SQL, LAW)
    assert served.scales("base") == served.scales("") == (0.5, 0, 0)
    assert served.scales("law") == (0.5, 0, 1)
    served.find("base").chosen_scales = (0.25,)
    assert served.scales("sql") == (0.25, 1, 0)


def test_the_lora_field_scales_only_unnamed_adapters():
    served = Served(STYLE, SQL, LAW)
    assert served.scales("sql", {}) == (0, 1, 0)
    assert served.scales("sql", {0: 2, 1: 1, 2: 0}) == (2, 1, 0)
    for name, asked in [("base", {1: 1}), ("sql", {2: 0.1}), ("sql", {1: 0})]:
        assert "select it with model" in refusal(served.scales, name, asked).message


def test_a_mistyped_name_is_refused_once_an_adapter_has_had_a_name():
    served = Served(STYLE)
    assert served.find("sqll").name == "base"
    served.configure(STYLE, SQL)
    error = refusal(served.find, "sqll")
    assert (error.status, error.message[-21:]) == (404, "choose from base, sql")
    served.configure(STYLE)
    assert refusal(served.find, "sql").status == 404


def test_an_adapters_name_wins_over_the_bases_pattern():
    served = Served(SQL, aliases=("base", "*"))
    assert [served.find(name).name for name in ("sql", "other")] == ["sql", "base"]


@pytest.mark.parametrize(("allowed", "other"), [("base", "sql"), ("sql", "base"), ("sql", "law")])
def test_a_key_gets_only_the_names_on_its_list(allowed, other):
    served = Served(SQL, LAW)
    caller = Caller("ann", models=frozenset([allowed]))
    assert served.find("", caller).name == allowed
    assert refusal(served.find, other, caller).status == 403
    assert refusal(served.find, "typo", caller).message.endswith(f"choose from {allowed}")


def test_during_a_reload_a_name_means_what_the_workers_have_loaded():
    served = Served(SQL)
    served.configure(LAW, SQL)
    assert served.scales("sql") == (1,)
    assert refusal(served.scales, "law").status == 503
    served.load(LAW, SQL)
    assert served.scales("sql") == (0, 1)


def test_a_chosen_scale_outlives_a_new_name_but_never_passes_to_a_named_adapter():
    served = Served(STYLE)
    served.find("base").chosen_scales = (0.25,)
    served.load(STYLE, SQL)
    assert served.scales("base") == (0.25, 0)
    served.load(SQL)
    assert served.scales("base") == (0,)


def test_another_hosts_adapter_does_not_take_a_name_that_is_taken(caplog):
    pool = Pool([], QueueLimits(10, 10), 1)
    catalog = Catalog(pool, {}, ModelConfig(), {})
    pool.configure(["base", "law"], QueueLimits(10, 10), 1)
    pool.models["base"].workers.info = model_info(adapters=(SQL, LAW))
    assert catalog.find(ANONYMOUS, "sql").pool.name == "base"
    assert catalog.find(ANONYMOUS, "law").pool.name == "law"
    assert caplog.text.count("its name is taken") == 1
