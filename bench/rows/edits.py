"""The model repeats a given text with one word changed, so speculation has much to copy."""

from difflib import SequenceMatcher
from random import Random

from bench.client import COMPLETION, BadReply, Client
from bench.prompts import DRAFTS, RATE
from bench.report import PEER, Metric, Target
from bench.rig import Rig, ServerShape
from bench.row import Row, Sample

TOKENS = Metric("tokens")
EDITS = Metric("edits made")
LIKENESS = Metric("match with the wanted text")
_SPECULATING = f"{PEER} n-gram"
_SPEC_TYPES = ("ngram-simple", "ngram-mod")
_SHAPE = ServerShape(n_slots=4, n_ctx=4096)
_LEAST_LIKENESS = 0.9
_OLD, _NEW = "trawler", "yacht"
_SENTENCES = (
    "The {0} leaves the northern pier at seven, unless fog has closed the channel.",
    "Tickets are sold in a green hut beside the fish market, and bicycles travel for free.",
    "In winter the crossing takes almost an hour, because ice drifts down from the upper lakes.",
    "Passengers who want breakfast will find soup, bread and strong coffee on the lower deck.",
    "Halfway across, the {0} slows down near a rocky island where seals often rest.",
    "Its engine was replaced four years ago, and now burns about a third less fuel.",
    "School children use the early service, while farmers prefer the one after lunch.",
    "On the far shore a small bus waits to carry visitors up to the old copper mine.",
    "When the last trip is over, the crew washes the {0} and ties it up for the night.",
)
# A small model ignores an instruction, and skips sentences. So the prompt is raw, has an example,
# numbers its lines, and begins the answer with the first line.
_PROMPT = """Draft:
1. The cat sat by the door.
2. It was raining, and nobody came.
3. Later the cat ate its dinner.

Final copy:
1. The dog sat by the door.
2. It was raining, and nobody came.
3. Later the dog ate its dinner.

Draft:
{original}

Final copy:
{opening}"""


def row(rig: Rig) -> Row:
    sentences = rig.size(_SENTENCES, _SENTENCES[:5])
    text = "\n".join(f"{number}. {sentence}" for number, sentence in enumerate(sentences, 1))

    async def workload(client: Client, _rng: Random) -> Sample:
        opening, _, wanted = text.format(_NEW).partition("\n")
        prompt = _PROMPT.format(original=text.format(_OLD), opening=opening)
        body = {"prompt": prompt, "temperature": 0, "stop": ["\n\n"], "n_predict": 300}
        reply = await client.post(COMPLETION, body | {"stream": True})
        likeness = SequenceMatcher(None, reply.text.split(), wanted.split()).ratio()
        if likeness < _LEAST_LIKENESS:
            raise BadReply(f"the model did not return the text, but {reply.text!r}")
        n = reply.timing("predicted_n")
        return {
            RATE: n / reply.seconds,
            TOKENS: n,
            DRAFTS: reply.timing("draft_n_accepted"),
            EDITS: reply.text.count(_NEW),
            LIKENESS: likeness,
        }

    contenders = [rig.slotpool(_SHAPE, workload), *rig.peers(_SHAPE, workload)]
    for kind in _SPEC_TYPES:
        contenders += rig.peers(
            _SHAPE, workload, "--spec-type", kind, family=_SPECULATING, variant=f"({kind})"
        )
    targets = [Target(RATE, 1.5, PEER), Target(RATE, None, _SPECULATING)]
    return Row("a given text, returned with small edits", contenders, targets)
