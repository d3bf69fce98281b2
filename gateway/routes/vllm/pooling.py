"""What /score and /classify share: some fields of the request, and the frame of the reply."""

import time
from collections.abc import Sequence
from typing import Any

from pydantic import AliasChoices, Field

from gateway.generation.adapters import AdapterScale
from gateway.http.body import Body
from gateway.routes.call import Call
from protocol.tokens import count


class HeadFields(Body):
    """The fields of a request that runs a model's scoring head."""

    use_activation: bool = Field(
        True,
        validation_alias=AliasChoices("use_activation", "activation"),
        description="false for logits",
    )
    lora: list[AdapterScale] | None = None


def reply_frame(call: Call, kind: str, inputs: Sequence[bytes]) -> dict[str, Any]:
    """Return all of a reply but its `data`. `kind` begins its id."""
    n_tokens = sum(map(count, inputs))
    return {
        "id": f"{kind}-{call.id}",
        "object": "list",
        "created": int(time.time()),
        "model": call.use.served.name,
        "usage": {"prompt_tokens": n_tokens, "completion_tokens": 0, "total_tokens": n_tokens},
    }
