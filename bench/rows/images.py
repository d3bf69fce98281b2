"""An image that is new, one that was seen after other text, and one that arrives among streams."""

from itertools import pairwise
from random import Random

from PIL import Image

from bench.client import CHAT, COMPLETION, BadReply, Client, Json
from bench.prompts import data_url, varied, words
from bench.report import OURS, PEER, Metric, Target
from bench.rig import Rig, Shape, model_file, served, warmed
from bench.row import Row, Sample
from protocol.launch.model import ModelSettings
from worker.models.projectors import resolve_projector

NEW = Metric("new image (s)", lower_is_better=True)
SEEN = Metric("seen image (s)", lower_is_better=True)
GAP = Metric("worst gap (s)", lower_is_better=True)
AMONG = Metric("among streams (s)", lower_is_better=True)
_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SHAPE = Shape(n_slots=4, n_ctx=8192)
_SIDE, _TOKENS = 512, 64  # which makes two tiles: the image, and its overview
_N_STREAMS = 2
_ENDLESS = 1900  # tokens; the client hangs up long before


def _picture(rng: Random) -> str:
    patches = Image.frombytes("RGB", (16, 16), rng.randbytes(16 * 16 * 3))
    return data_url(patches.resize((_SIDE, _SIDE)))


def _about(url: str, rng: Random) -> Json:
    parts = [
        {"type": "text", "text": words(rng, 12)},
        {"type": "image_url", "image_url": {"url": url}},
    ]
    return {"messages": [{"role": "user", "content": parts}]} | varied(rng, 1)


async def _workload(client: Client, rng: Random) -> Sample:
    url = _picture(rng)
    new, seen = [await client.post(CHAT, _about(url, rng)) for _ in range(2)]
    if seen.timing("prompt_n") < 2 * _TOKENS:
        raise BadReply("the image's tokens were not all computed")
    streams = [
        await client.start(COMPLETION, {"prompt": words(rng, 8)} | varied(rng, _ENDLESS))
        for _ in range(_N_STREAMS)
    ]
    for stream in streams:
        await stream.flowing(12)
    among = await client.post(CHAT, _about(_picture(rng), rng))
    for stream in streams:
        await stream.flowing(stream.n_events + 2)  # so that the last gap has its end
        stream.hang_up()
    gaps = [
        after - before
        for stream in streams
        for before, after in pairwise((await stream.reply()).token_times)
        if after > among.sent
    ]
    return {NEW: new.seconds, SEEN: seen.seconds, GAP: max(gaps), AMONG: among.seconds}


def row(rig: Rig) -> Row:
    model = model_file(_MODEL)
    projector = resolve_projector(ModelSettings(hf_repo=_MODEL), model)
    flags = (*_SHAPE.flags, "--mmproj", projector, "--image-max-tokens", _TOKENS)
    workload = warmed(_workload, _SHAPE)
    return Row(
        f"SmolVLM-256M and an image of two tiles: alone, again, and among {_N_STREAMS} streams",
        [
            served(OURS, "", [rig.slotpool_command(model, 1, *flags)], workload),
            served(PEER, "", rig.peer_commands(model, 1, *flags), workload),
        ],
        [
            Target(NEW, 1, PEER),
            Target(SEEN, 5, PEER),
            Target(GAP, None, PEER),
            Target(AMONG, None, PEER),
        ],
    )
