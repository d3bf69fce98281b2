"""Which servers of a shared store may run a batch's lines."""

import pytest

from gateway.batches.line import find_model
from gateway.config.settings import ServerSettings
from gateway.generation.catalog import Catalog, ModelConfig
from gateway.pool.admission import QueueLimits
from gateway.pool.pool import Pool
from gateway.routes.call import Service
from gateway.store.batches_lines import Backlog
from protocol.model import Purpose


@pytest.mark.parametrize(
    ("backlog", "is_served"),
    [
        (Backlog("anonymous", "qwen", "/v1/completions"), True),
        (Backlog("anonymous", "gemma", "/v1/completions"), False),
        (Backlog("anonymous", "qwen", "/v1/embeddings"), False),
        (Backlog("ann", "qwen", "/v1/completions"), False),
    ],
)
def test_a_server_that_answers_to_any_name_leaves_another_servers_lines_alone(backlog, is_served):
    pool = Pool(["qwen"], QueueLimits(1, 1), 1)
    config = ModelConfig(purpose=Purpose.COMPLETION)
    catalog = Catalog(pool, {"qwen": config}, config, {"qwen": "qwen"})
    service = Service(ServerSettings(store="off"), pool, catalog)
    assert bool(find_model(service, backlog)) == is_served
