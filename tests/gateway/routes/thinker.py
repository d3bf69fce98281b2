"""What makes the tiny model think, call tools and stop, although its weights are random."""

from typing import Literal

import anthropic
import openai
from pydantic import BaseModel

from tests.server import PATIENCE, literal
from tests.tiny import CONTROL, FILL_IN, MERGES

TEMPLATE = """\
{% if reasoning_effort %}
Effort: {{ reasoning_effort }}
{% endif %}
{% if persona %}
Persona: {{ persona }}
{% endif %}
{% for turn in messages %}
{% if turn.role == 'system' and not loop.first %}
{{ raise_exception('a system message must come first') }}
{% elif turn.content == 'forbidden' %}
{{ raise_exception('that word is not allowed') }}
{% endif %}
<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}
<think>{{ turn.reasoning_content }}</think>
{% endif %}
{{ turn.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}
<think></think>
{% else %}
<think>
{% endif %}
{% endif %}
"""

_FIRST_CONTROL = 256 + len(MERGES)
_ENDS = range(_FIRST_CONTROL, _FIRST_CONTROL + len(CONTROL + FILL_IN))  # most end a reply
# With these, a constrained reply has no needless whitespace, names the city before the days, and
# ends as soon as it may.
TERSE = {
    "temperature": 0,
    "logit_bias": {_FIRST_CONTROL + CONTROL.index("<|im_end|>"): 100}
    | dict.fromkeys(b" \t\r\nd", -100),
}
RELUCTANT = TERSE | {"logit_bias": TERSE["logit_bias"] | dict.fromkeys(_ENDS, -200)}  # to end


class Weather(BaseModel):
    city: Literal["Zürich"]
    days: Literal[3]


FORECAST = Weather(city="Zürich", days=3)


def saying(text):
    """Fields that force this output."""
    return {"grammar": literal(text), "temperature": 0}


THOUGHTFUL = saying("Pears, maybe.</think>\n\nA pear.")


def openai_client(server):
    return _client(openai.OpenAI, f"{server.url}/v1", "none")


def anthropic_client(server, key="none"):
    return _client(anthropic.Anthropic, server.url, key)


def _client(sdk, url, key):
    return sdk(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE)
