"""The code that runs in the gateway's child processes: workers, tokenizers and probes."""
