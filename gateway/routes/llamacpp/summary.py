"""Writes a generation's settings and its final fields as llama-server does."""

from typing import Any

from gateway.generation.body import GenerationBody
from gateway.generation.catalog import ServedModel
from gateway.generation.choices import Choice
from gateway.generation.params import params_json
from gateway.generation.prompts import as_text
from protocol.params import Params
from protocol.tasks import Scales

_ALWAYS_OFF = {"grammar_lazy": False, "backend_sampling": False}  # its clients look for these


def settings_json(params: Params, scales: Scales, served: ServedModel) -> dict[str, Any]:
    special = served.info.vocabulary.special if params.ignore_eos else ()
    lora = [{"id": id, "scale": scale} for id, scale in enumerate(scales)]
    endings = [token.id for token in special if token.ends_generation]
    return params_json(params, endings) | _ALWAYS_OFF | {"lora": lora}


def summary_json(
    choice: Choice, body: GenerationBody, served: ServedModel, prompt: bytes
) -> dict[str, Any]:
    assert choice.final
    return {
        "id_slot": choice.job.slot_id,
        "stop": True,
        "model": served.name,
        "tokens_predicted": choice.n_generated,
        "tokens_evaluated": choice.n_prompt,
        "generation_settings": settings_json(choice.task.params, choice.task.scales, served)
        | {"stream": body.stream, "timings_per_token": body.timings_per_token},
        "prompt": as_text(prompt),
        "has_new_line": choice.job.has_new_line,
        "truncated": choice.final.truncated,
        "stop_type": choice.final.stop_type,
        "stopping_word": choice.final.stopping_word,
        "tokens_cached": choice.n_prompt + max(choice.n_generated - 1, 0),
        "timings": choice.timings(),
    }
