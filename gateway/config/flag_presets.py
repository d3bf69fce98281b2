"""llama-server's flags that each stand for several others. Editor plug-ins' guides use them."""

_FOR_EDITORS = "--port 8012 -b 1024 -ub 1024"
_CODER = "ggml-org/Qwen2.5-Coder-{}B-Q8_0-GGUF"
_DRAFT = f"-hfd {_CODER.format(0.5)}"
_MODELS = {
    "--fim-qwen-1.5b-default": _CODER.format(1.5),
    "--fim-qwen-3b-default": _CODER.format(3),
    "--fim-qwen-7b-default": _CODER.format(7),
    "--fim-qwen-7b-spec": f"{_CODER.format(7)} {_DRAFT}",
    "--fim-qwen-14b-spec": f"{_CODER.format(14)} {_DRAFT}",
    "--fim-qwen-30b-default": "ggml-org/Qwen3-Coder-30B-A3B-Instruct-Q8_0-GGUF",
}

PRESETS = {flag: f"-hf {model} {_FOR_EDITORS}".split() for flag, model in _MODELS.items()}
