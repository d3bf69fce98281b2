"""llama-server flags that are accepted and change nothing here, with whether each takes a value."""

_SWITCHES = """
    --metrics --slots --jinja --no-jinja -cb --cont-batching -bs --backend-sampling
    --warmup --no-warmup --perf --no-perf --no-mmproj --no-mmproj-auto -e --escape
    --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps
    --cache-idle-slots --no-cache-idle-slots
"""
_WITH_VALUES = """
    --threads-http --log-colors --cache-reuse -sps --slot-prompt-similarity -dt --defrag-thold
    --poll --poll-batch
"""

INERT_FLAGS = dict.fromkeys(_SWITCHES.split(), False) | dict.fromkeys(_WITH_VALUES.split(), True)
