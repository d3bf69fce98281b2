"""One of every class on the wire: as the last release sends it, and with what it has gained."""

from dataclasses import replace

from protocol.costs import Costs
from protocol.drafts import DraftCount, PastReply
from protocol.media import Media, MediaSpan, ProjectorInfo
from protocol.messages import (
    Drain,
    Draining,
    Heartbeat,
    Hello,
    Refusal,
    SetStreamInterval,
    State,
    Status,
    Step,
    TaskList,
    TierUse,
    UnknownWorker,
)
from protocol.model import (
    Adapter,
    FillInTokens,
    ModelInfo,
    Pooling,
    Purpose,
    ScoringHead,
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
    MediaInspected,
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
    EndReasoning,
    ForgetReplies,
    InspectMedia,
    LearnReplies,
    ReasoningEnd,
    ReasoningMarkers,
    Rerank,
    Resume,
    SlotErase,
    SlotRestore,
    SlotSave,
    SpecialTokenMode,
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
    Tokenize(
        id=7, prompts=(("a", TOKEN),), add_special=True, special_tokens=SpecialTokenMode.ALL_AS_TEXT
    ),
    Detokenize(id=8, sequences=(TOKEN,), as_pieces=True),
    CheckGrammar(id=9, grammar="a", guide="b"),
    Cancel(10),
)
MEDIA = (Media(b"file", b"digest", (MediaSpan(0, 1, 2),)),)
FULL_INFO = replace(
    INFO,
    adapters=(Adapter("a.gguf", 0.5, "def"),),
    file_type="Q8_0",
    projector=ProjectorInfo("def", ("image",)),
    learns_replies=True,
)
FULL_RESULTS = (
    Progress(1, 2, 3, 0.5, Tier.DISK, 4),
    PromptScores(1, (SCORE,), (b"frame",)),
    Final(1, StopType.EOS, "", False, 0.5, 4, 3, 2, (DraftCount("mtp", 4, 3),)),
    MediaInspected(2, "def", (TOKEN, 64)),
)
FULL_TASKS = (
    Completion(
        tokens=TOKEN,
        params=ADAPTIVE,
        thought=ReasoningMarkers("<", (">",), True, "!", ("x",)),
        media=MEDIA,
        owner="ann",
        prediction=TOKEN,
    ),
    Embedding(tokens=TOKEN, media=MEDIA),
    InspectMedia(id=2, data=b"file"),
    CacheErase(id=1, slot=2),
    ForgetReplies(),
    LearnReplies((PastReply("ann", "s", TOKEN),)),
)
LAST_RELEASE = {
    "hello": Hello(STATUS, "abc", FULL_INFO, ("gather",), Costs(((1, 0.5),), 1, 2, 3, 4, 5), "id"),
    "step": Step(RESULTS + FULL_RESULTS, (1, 2), None, 4, 0.5, 2, ((1, 20),), (2,), 3, (5,)),
    "pulse": Heartbeat(1, 2, (TierUse(Tier.HOST, 3, 4, False, 0.5),), 64, 0.5),
    "orders": TaskList(TASKS + FULL_TASKS),
    "stranger": UnknownWorker(),
    "refusal": Refusal("why"),
    "gather": SetStreamInterval(0.25),
    "drain": Drain("id", 99),
    "draining": Draining(True),
}
CONVERSATION = CachedConversation(TOKEN, (0.5,), "salt")
REASONING_END = ReasoningEnd(ReasoningMarkers("<", (">",), True), "Enough.", ">", 3)
ADDED = {
    "orders-of-a-batch": TaskList((Completion(tokens=TOKEN, params=PARAMS, is_batch=True),)),
    "orders-that-end-reasoning": TaskList(
        (
            Completion(tokens=TOKEN, params=PARAMS, reasoning_end=REASONING_END),
            EndReasoning(1, REASONING_END),
        )
    ),
    "hello-with-cell-read": Hello(STATUS, "abc", None, (), Costs(((1, 0.5),), 1, 2, 3, 4, 5, 6)),
    "hello-with-digest": Hello(STATUS, "abc", replace(INFO, digest="def")),
    "hello-with-a-head-and-a-named-adapter": Hello(
        STATUS,
        "abc",
        replace(
            INFO,
            adapters=(Adapter("a.gguf", 0.0, "def", "sql"),),
            head=ScoringHead(("yes", "no"), "regression", True),
        ),
    ),
    "step-with-all-outputs": Step((Ranked(6, 0.5, (0.5, 0.25)),)),
    "step-with-a-cache-time": Step((Progress(1, 2, 3, 0.5, Tier.DISK, 0, True, 0.25),)),
    "step-with-a-conversation": Step((SlotErased(9, 1, CONVERSATION),)),
    "orders-with-rules-and-salts": TaskList(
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
