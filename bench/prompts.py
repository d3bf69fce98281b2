"""Random prompts and sampling settings, which give speculation nothing to copy."""

import base64
import io
from random import Random
from typing import Any

from PIL.Image import Image

from bench.report import Metric

RATE = Metric("tokens/s")
DRAFTS = Metric("drafts accepted")

# Each is one token in the usual vocabularies, so a count of words is about a count of tokens.
_WORDS = """
time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work government number
night point home water room mother area money story fact month lot right study book eye job word
business issue side kind head house service friend father power hour game line end member law car
city community name president team minute idea body information back parent face level office door
health person art war history party result change morning reason research girl moment air teacher
force education foot boy age policy music market sense nation plan college interest experience
effect class control care field development role effort rate heart show leader light voice wife
police mind price report decision son view town road arm value building action model season society
tax director position player record paper space ground form event matter center couple site project
activity star table need court oil situation cost industry figure street image phone data picture
practice piece land product doctor wall patient worker news test movie north love support step baby
computer type attention film tree source hair window evidence population truth song river garden
"""
WORDS = _WORDS.split()

# A small model repeats itself when greedy, and also once top-p and min-p leave it one choice.
_VARIED = {"temperature": 1.5, "top_k": 40, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}


def random_words(rng: Random, n: int) -> str:
    return " ".join(rng.choices(WORDS, k=n))


def random_ids(rng: Random, n: int) -> list[int]:
    """Return `n` token ids that are ordinary tokens in the usual vocabularies."""
    return rng.choices(range(300, 30_000), k=n)


def data_url(image: Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def varied_fields(rng: Random, n_tokens: int) -> dict[str, Any]:
    """Return the request fields for a stream of exactly `n_tokens` tokens that does not repeat."""
    return _VARIED | {"stream": True, "n_predict": n_tokens, "seed": rng.getrandbits(31)}
