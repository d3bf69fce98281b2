"""Flags of llama-server and vLLM that have no effect here: some are accepted, some refused."""

_SWITCHES = """
    --metrics --slots --props --jinja --no-jinja -cb --cont-batching
    --warmup --no-warmup --perf --no-perf -e --escape
    -no-ag --no-agent
    --no-ui-mcp-proxy --no-webui-mcp-proxy --no-skip-chat-parsing
    --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
    --no-log-jsonl --cache-idle-slots --no-cache-idle-slots
    --spec-draft-backend-sampling --no-spec-draft-backend-sampling
    --enable-lora
"""
_WITH_VALUES = """
    --threads-http --log-colors --cache-reuse -sps --slot-prompt-similarity -dt --defrag-thold
    -lzm --lazy-mode --moe-cache-cpu-share -lcs --lookup-cache-static -lcd --lookup-cache-dynamic
    --poll --poll-batch -cms --checkpoint-min-step
    --cpu-strict -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch --prio-batch
    -Cd --cpu-mask-draft --spec-draft-cpu-mask -Crd --cpu-range-draft --spec-draft-cpu-range
    -Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch
    -Crbd --cpu-range-batch-draft --spec-draft-cpu-range-batch
    --cpu-strict-draft --spec-draft-cpu-strict
    --cpu-strict-batch-draft --spec-draft-cpu-strict-batch
    --prio-draft --spec-draft-prio --prio-batch-draft --spec-draft-prio-batch
    -td --threads-draft --spec-draft-threads -tbd --threads-batch-draft --spec-draft-threads-batch
    -ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v
    --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match
    --spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits
    --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits
    --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits
    --spec-draft-poll --poll-draft --spec-draft-poll-batch --poll-batch-draft
    --spec-draft-n-ubatch --spec-draft-p-split --draft-p-split --spec-draft-sampling
    --max-loras --max-cpu-loras --max-lora-rank
"""
# Switches for what this server lacks. A file may name one, to turn it off.
_LACKING = """
    -ag --agent --ui-mcp-proxy --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls --connect
    --allow-unauthenticated-tools --skip-chat-parsing --log-jsonl -nocb --no-cont-batching
    --no-escape -cmoed --cpu-moe-draft --spec-draft-cpu-moe
"""
LACKING_SWITCHES = frozenset(_LACKING.split())
# A file may name a flag by its variable. These are the ones that are not spelled as their flags.
FLAGS_BY_VARIABLE = {
    "HF_TOKEN": "--hf-token",
    "LLAMA_ARG_ENDPOINT_METRICS": "--metrics",
    "LLAMA_ARG_ENDPOINT_PROPS": "--props",
    "LLAMA_ARG_ENDPOINT_SLOTS": "--slots",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K": "--cache-type-k-draft",
    "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V": "--cache-type-v-draft",
    "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT": "--checkpoint-min-step",
    "LLAMA_ARG_STATIC_PATH": "--path",
}
_ADVICE = {
    "--video-fps --video-timestamp-interval --video-ffmpeg-dir": "this server reads no video",
    "-mu --model-url -dr --docker-repo": "use -hf, or download the file and give it to -m",
    "--rpc": "run slotpool-worker on the other hosts",
    "-nocb --no-cont-batching": "batching is always continuous, but -np 1 runs one at a time",
    "--log-jsonl": "use --log-format json",
}

INERT_FLAGS = dict.fromkeys(_SWITCHES.split(), False) | dict.fromkeys(_WITH_VALUES.split(), True)
"""The flags that are accepted and change nothing here, with whether each takes a value."""
REFUSAL_ADVICE = {flag: advice for flags, advice in _ADVICE.items() for flag in flags.split()}
