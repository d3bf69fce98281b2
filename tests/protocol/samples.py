"""One of every class on the wire: as the first release had it, and with what it has gained."""

from dataclasses import replace

from protocol.costs import Costs
from protocol.drafts import DraftCount, PastReply
from protocol.media import Media, ProjectorInfo, Span
from protocol.messages import (
    Drain,
    Draining,
    Gather,
    Hello,
    Orders,
    Pulse,
    Refusal,
    State,
    Status,
    Step,
    Stranger,
    TierUse,
)
from protocol.model import (
    Adapter,
    FillInTokens,
    ModelInfo,
    Pooling,
    Purpose,
    SpecialToken,
    VocabularyInfo,
)
from protocol.params import Params
from protocol.results import (
    Cancelled,
    Candidate,
    Detokenized,
    Embedded,
    Failure,
    Final,
    GrammarChecked,
    Inspected,
    Partial,
    Preempted,
    Progress,
    PromptScores,
    Ranked,
    Score,
    SlotErased,
    SlotRestored,
    SlotSaved,
    StopType,
    Tier,
    Tokenized,
)
from protocol.stages import Stage
from protocol.tasks import (
    CachedConversation,
    CacheErase,
    Cancel,
    CheckGrammar,
    Completion,
    Detokenize,
    Embedding,
    Forget,
    Inspect,
    Learn,
    Rerank,
    Resume,
    SlotErase,
    SlotRestore,
    SlotSave,
    Spelling,
    Thought,
    Tokenize,
    TokenRules,
)

TOKEN = b"\x07\0\0\0"
SCORE = Score(Candidate(7, b"a", -0.5), (Candidate(8, b"b", -0.25),))
SPECIAL = (SpecialToken(2, "</s>", True, True),)
VOCABULARY = VocabularyInfo(
    9, 2, SPECIAL, 1, 2, -1, "<s>", "</s>", True, False, False, FillInTokens(3, 4, 5, 6, -1)
)
INFO = ModelInfo(
    *("m.gguf", "abc", Purpose.COMPLETION, Pooling.NONE, 4, 256, 1024, 4096, 512, 64, 1000, 2000),
    *(VOCABULARY, "chat", "tools", "rerank", 0, (Adapter("a.gguf", 0.5),), Params(), True, False),
    build="build",
)
STATUS = Status("m", 1, "host", "CUDA0", State.READY, 99, 2, "error")
RESULTS = (
    Progress(1, 2, 3, 0.5),
    PromptScores(1, (SCORE,)),
    Partial(1, TOKEN, "é"),
    Partial(1, TOKEN, "a", (SCORE,), 2.5),
    Final(1, StopType.WORD, "stop", True, 0.5, 4, 3),
    Preempted(2),
    Cancelled(3),
    Failure(4, "why", True),
    Embedded(5, TOKEN),
    Ranked(6, 0.5),
    SlotSaved(7, 1, 2),
    SlotRestored(8, TOKEN, (0.5,), "salt", 2, True),
    SlotErased(9, 1),
    Tokenized(10, (TOKEN,)),
    Detokenized(11, (b"a",)),
    GrammarChecked(12),
)
PARAMS = Params(seed=5, top_k=7, logit_bias=((7, 0.5),), stop=("x",))
ADAPTIVE = Params(samplers=(Stage.ADAPTIVE_P,), adaptive_target=0.5)
TASKS = (
    Completion(id=1, slot=2, tokens=TOKEN, params=PARAMS, salt="s", resume=Resume(TOKEN, 1, 2.5)),
    Embedding(id=2, slot=1, index=3, tokens=TOKEN, scales=(0.5,)),
    Rerank(id=3, slot=1, index=2, tokens=TOKEN),
    SlotSave(id=4, slot=1, filename="a"),
    SlotRestore(id=5, slot=1, filename="b"),
    SlotErase(id=6, slot=1),
    Tokenize(id=7, prompts=(("a", TOKEN),), add_special=True, spelling=Spelling.ALL_AS_TEXT),
    Detokenize(id=8, sequences=(TOKEN,), as_pieces=True),
    CheckGrammar(id=9, grammar="a", guide="b"),
    Cancel(10),
)
RELEASED = {
    "hello": Hello(STATUS, "abc", INFO),
    "step": Step(RESULTS, (1, 2), (3,), 4, 0.5, 2),
    "pulse": Pulse(1, 2),
    "orders": Orders(TASKS),
    "stranger": Stranger(),
    "refusal": Refusal("why"),
}
MEDIA = (Media(b"file", b"digest", (Span(0, 1, 2),)),)
CONVERSATION = CachedConversation(TOKEN, (0.5,), "salt", 1)
GROWN = {
    "hello-with-costs": Hello(STATUS, "abc", None, ("gather",), Costs(((1, 0.5),), 1, 2, 3, 4)),
    "step-with-deltas": Step((), stored=((1, 20),), evicted=(2,), free_cells=3),
    "step-with-encoded-scores": Step((PromptScores(1, (SCORE,), (b"frame",)),)),
    "orders-with-adaptive-p": Orders((Completion(tokens=TOKEN, params=ADAPTIVE),)),
    "step-with-drafts": Step((Final(1, StopType.EOS, "", False, 0.5, 4, 3, 2),)),
    "hello-with-file-type": Hello(STATUS, "abc", replace(INFO, file_type="Q8_0")),
    "orders-with-a-thought": Orders(
        (Completion(tokens=TOKEN, params=PARAMS, thought=Thought("<", (">",), True, "!", ("x",))),)
    ),
    "step-with-tiers": Step((Progress(1, 2, 3, 0.5, Tier.DISK, 4),), published=(5,)),
    "pulse-with-tiers": Pulse(1, 2, (TierUse(Tier.HOST, 3, 4, False, 0.5),)),
    "pulse-with-encoding": Pulse(1, 2, (), 64, 0.5),
    "orders-to-erase": Orders((CacheErase(id=1, slot=2),)),
    "hello-with-projector": Hello(
        STATUS, "abc", replace(INFO, projector=ProjectorInfo("def", ("image",)))
    ),
    "orders-with-media": Orders(
        (
            Completion(tokens=TOKEN, params=PARAMS, media=MEDIA),
            Embedding(tokens=TOKEN, media=MEDIA),
            Inspect(id=2, data=b"file"),
        )
    ),
    "step-with-an-inspection": Step((Inspected(2, "def", (TOKEN, 64)),)),
    "orders-to-draft": Orders(
        (
            Forget(),
            Learn((PastReply("ann", "s", TOKEN),)),
            Completion(tokens=TOKEN, params=PARAMS, owner="ann", prediction=TOKEN),
        )
    ),
    "step-with-draft-counts": Step(
        (Final(1, StopType.EOS, "", False, 0.5, 4, 3, 2, (DraftCount("mtp", 4, 3),)),)
    ),
    "hello-that-learns": Hello(STATUS, "abc", replace(INFO, learns_replies=True)),
    "gather": Gather(0.25),
    "hello-with-cell-read": Hello(STATUS, "abc", None, (), Costs(((1, 0.5),), 1, 2, 3, 4, 5, 6)),
    "drain": Drain("id", 99),
    "draining": Draining(True),
    "hello-with-launcher": Hello(
        STATUS, "abc", replace(INFO, adapters=(Adapter("a.gguf", 0.5, "def"),)), launcher="id"
    ),
    "hello-with-digest": Hello(STATUS, "abc", replace(INFO, digest="def")),
    "step-with-a-conversation": Step((SlotErased(9, 1, CONVERSATION),)),
    "orders-with-rules-and-salts": Orders(
        (
            Completion(
                tokens=TOKEN, params=PARAMS, rules=TokenRules(TOKEN, TOKEN, (TOKEN,), 2, True)
            ),
            Embedding(tokens=TOKEN, salt="s"),
            Rerank(tokens=TOKEN, salt="s"),
            SlotRestore(filename="a", salt_prefix="s"),
            CacheErase(only=(CONVERSATION,)),
            CheckGrammar(schema="{}", value="1"),
        )
    ),
}
