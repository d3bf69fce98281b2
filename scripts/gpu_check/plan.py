"""The stages of the check. Those that tell the most in the least time come first."""

import sys
from pathlib import Path

from gateway.engines.build import native_recipe
from scripts.gpu_check.stages import Stage

_FIRST_ROWS = ("gpu-64", "gpu-one", "gpu-replay", "gpu-q8", "gpu-uneven")
_FURTHER_MODELS = {"hybrid": "qwen3.5-9b", "experts": "qwen3-30b-a3b-quarter"}  # each has one row
_LAST_ROWS = ("gpu-turnover", "gpu-penalty", "gpu-schema")
_HOUR = 3600


def plan(folder: Path, shape: str, n_runs: int, simulated: bool) -> list[Stage]:
    key = native_recipe().key
    tree, model = folder / f"cmake-{key}", folder / f"{shape}.gguf"
    offline = {"SLOTPOOL_CACHE": str(folder), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    offline["SLOTPOOL_ENGINE"] = str(tree / "engine")

    def prepare(job: str, *arguments: object) -> list[str]:
        return [sys.executable, "-m", "scripts.gpu_check.prepare", job, *map(str, arguments)]

    def job(name: str, needs: tuple[str, ...], *command: object, limit: int = _HOUR // 3) -> Stage:
        python = [f"{folder}/venv/bin/python", "-m", "bench.card", *["--simulated"] * simulated]
        return Stage(name, [*python, *map(str, command)], needs, offline, limit)

    served = ("devices", "model")

    def bench(row: str, file: Path = model, written_by: str = "model") -> Stage:
        flags = f"--model={file}", f"--peer={tree}/bin/llama-server", f"--runs={n_runs}"
        needs = "devices", written_by
        return job(row, needs, "bench", *flags, f"--rows={row}", limit=n_runs * _HOUR // 3)

    further = []
    for kind, own_shape in _FURTHER_MODELS.items():
        file, written_by = folder / f"{own_shape}.gguf", f"model-{kind}"
        further.append(job(written_by, ("install",), "model", file, own_shape))
        further.append(bench(f"gpu-{kind}", file, written_by))
    return [
        Stage("machine", prepare("machine" if simulated else "card", tree)),
        Stage("fetch", prepare("fetch", folder), ("machine",), limit=_HOUR),
        Stage("install", prepare("install", folder), ("fetch",)),
        Stage("compile", prepare("compile", folder, tree), ("install",), limit=6 * _HOUR),
        job("devices", ("compile",), "devices"),
        job("model", ("install",), "model", model, shape),
        job("layout", served, "layout", model),
        job("steps", served, "steps", model),
        job("failover", served, "failover", model),
        job("tests", ("devices",), "tests"),
        *map(bench, _FIRST_ROWS),
        *further,
        *map(bench, _LAST_ROWS),
    ]
