"""The chat templates that `--chat-template` takes by name. They give llama.cpp's prompts.

In a message's format, `{text}` is its content, and `{trimmed}` is that content without the
whitespace around it.
"""

import json
import re
from dataclasses import dataclass, replace

_ROLES = "system", "user", "assistant"
_VALUES = {"text": "message.content", "trimmed": "message.content | trim"}
_PLACEHOLDER = re.compile(rf"\{{({'|'.join(_VALUES)})\}}")


@dataclass(frozen=True, slots=True)
class TurnLayout:
    """A simple chat template, as one format for each role and the text between messages."""

    system: str  # empty if there is no system role, and its text must join the user's
    user: str
    assistant: str
    reply: str = ""  # the generation prompt
    start: str = ""
    default_system: str = ""
    between: str = ""  # between any two messages
    after_assistant: str = ""  # between an assistant's message and the next message

    def as_jinja(self) -> str:
        return (
            _jinja_output(self.start)
            + _jinja_if("messages[0].role != 'system'", self.default_system)
            + "{% for message in messages %}\n"
            + _jinja_if("not loop.first", self.between)
            + _jinja_if(
                "not loop.first and loop.previtem.role == 'assistant'", self.after_assistant
            )
            + _jinja_if("message.role == 'system'", self.system)
            + _jinja_if("message.role not in ('system', 'assistant')", self.user)
            + _jinja_if("message.role == 'assistant'", self.assistant)
            + "{% endfor %}\n"
            + _jinja_if("add_generation_prompt", self.reply)
        )


def _jinja_if(condition: str, form: str) -> str:
    return f"{{% if {condition} %}}\n{_jinja_output(form)}{{% endif %}}\n" if form else ""


def _jinja_output(form: str) -> str:
    terms = [
        _VALUES[piece] if index % 2 else json.dumps(piece, ensure_ascii=False)
        for index, piece in enumerate(_PLACEHOLDER.split(form))
        if piece
    ]
    return "{{ " + " + ".join(terms) + " -}}\n" if terms else ""


def _uniform(form: str, names: tuple[str, ...] = _ROLES, **changes: str) -> TurnLayout:
    """Build a layout from one format with a `{role}`, and then apply `changes`.

    `names` are the model's words for system, user and assistant. The generation prompt is the start
    of an assistant's message.
    """
    forms = [form.replace("{role}", name) for name in names]
    layout = TurnLayout(*forms)
    return replace(layout, **{"reply": _PLACEHOLDER.split(layout.assistant)[0], **changes})


def _instruct(opener: str, system: str, user: str, assistant: str, bos: str = "") -> TurnLayout:
    """Build an [INST] layout, in which `opener` starts the prompt and follows each reply."""
    return TurnLayout(system, user, assistant, start=opener, after_assistant=bos + opener)


_SYS = "<<SYS>>\n{text}\n<</SYS>>\n\n"
_VICUNA = "USER: {text}\n", "ASSISTANT: {text}</s>\n", "ASSISTANT:"
_EXAONE = _uniform("[|{role}|]{trimmed}[|endofturn|]\n", user="[|user|]{trimmed}\n")
_GRANITE = _uniform("<|start_of_role|>{role}<|end_of_role|>{text}<|end_of_text|>\n")
_BAILING = "SYSTEM", "HUMAN", "ASSISTANT"
_HUNYUAN_SYSTEM = "{text}<｜hy_place▁holder▁no▁3｜>"

LAYOUTS = {
    "bailing": _uniform("<role>{role}</role>{text}", _BAILING),
    "bailing-think": _uniform(
        "<role>{role}</role>{text}", _BAILING, reply="<role>ASSISTANT</role><think>"
    ),
    "bailing2": _uniform(
        "<role>{role}</role>{text}<|role_end|>",
        _BAILING,
        default_system="<role>SYSTEM</role>detailed thinking off<|role_end|>",
    ),
    "chatglm3": _uniform("<|{role}|>\n {text}", start="[gMASK]sop", reply="<|assistant|>"),
    "chatglm4": _uniform("<|{role}|>\n{text}", start="[gMASK]<sop>"),
    "chatml": _uniform("<|im_start|>{role}\n{text}<|im_end|>\n"),
    "command-r": _uniform(
        "<|START_OF_TURN_TOKEN|><|{role}_TOKEN|>{trimmed}<|END_OF_TURN_TOKEN|>",
        ("SYSTEM", "USER", "CHATBOT"),
    ),
    "deepseek": TurnLayout(
        "{text}",
        "### Instruction:\n{text}\n",
        "### Response:\n{text}\n<|EOT|>\n",
        "### Response:\n",
    ),
    "deepseek-ocr": _uniform("{text}"),
    "deepseek2": TurnLayout(
        "{text}\n\n", "User: {text}\n\n", "Assistant: {text}<｜end▁of▁sentence｜>", "Assistant:"
    ),
    "deepseek3": _uniform(
        "<｜Assistant｜>{text}<｜end▁of▁sentence｜>", system="{text}\n\n", user="<｜User｜>{text}"
    ),
    "exaone-moe": _uniform("<|{role}|>\n{trimmed}<|endofturn|>\n"),
    "exaone3": _EXAONE,
    "exaone4": _EXAONE,
    "falcon3": _uniform("<|{role}|>\n{text}\n"),
    "gemma": _uniform(
        "<start_of_turn>{role}\n{trimmed}<end_of_turn>\n", ("", "user", "model"), system=""
    ),
    "gigachat": _uniform(
        "assistant<|role_sep|>{text}<|message_sep|>",
        start="<s>",
        system="{text}<|message_sep|>",
        user="user<|role_sep|>{text}<|message_sep|>"
        "available functions<|role_sep|>[]<|message_sep|>",
    ),
    "glmedge": _uniform("<|{role}|>\n{text}", reply="<|assistant|>"),
    "gpt-oss": _uniform(
        "<|start|>{role}<|message|>{text}<|end|>",
        assistant="<|start|>assistant<|message|>{text}<|return|>",
        reply="<|start|>assistant",
    ),
    "granite": _GRANITE,
    "granite-4.0": _GRANITE,
    "granite-4.1": _GRANITE,
    "grok-2": _uniform(
        "{role}: {trimmed}<|separator|>\n\n",
        ("System", "Human", "Assistant"),
        assistant="Assistant: {text}<|separator|>\n\n",
        reply="Assistant:",
    ),
    "hunyuan-dense": TurnLayout(
        _HUNYUAN_SYSTEM,
        "<｜hy_User｜>{text}<｜hy_Assistant｜>",
        "<｜hy_Assistant｜>{text}<｜hy_place▁holder▁no▁2｜>",
    ),
    "hunyuan-moe": TurnLayout(
        "<|startoftext|>{text}<|extra_4|>", "<|startoftext|>{text}<|extra_0|>", "{text}<|eos|>"
    ),
    "hunyuan-vl": TurnLayout(
        _HUNYUAN_SYSTEM,
        "{text}<｜hy_User｜>",
        "{text}<｜hy_Assistant｜>",
        start="<｜hy_begin▁of▁sentence｜>",
    ),
    "kimi-k2": _uniform("<|im_{role}|>{role}<|im_middle|>{text}<|im_end|>"),
    "llama2": _instruct("[INST] ", "{text}\n", "{text} [/INST]", "{text}</s>"),
    "llama2-sys": _instruct("[INST] ", _SYS, "{text} [/INST]", "{text}</s>"),
    "llama2-sys-bos": _instruct("[INST] ", _SYS, "{text} [/INST]", "{text}</s>", bos="<s>"),
    "llama2-sys-strip": _instruct(
        "[INST] ", "<<SYS>>\n{trimmed}\n<</SYS>>\n\n", "{trimmed} [/INST]", "{trimmed}</s>"
    ),
    "llama3": _uniform("<|start_header_id|>{role}<|end_header_id|>\n\n{trimmed}<|eot_id|>"),
    "llama4": _uniform("<|header_start|>{role}<|header_end|>\n\n{trimmed}<|eot|>"),
    "megrez": _uniform("<|role_start|>{role}<|role_end|>{text}<|turn_end|>"),
    "minicpm": _uniform("{trimmed}", user="<用户>{trimmed}<AI>"),
    "mistral-v1": _instruct(" [INST] ", "{text}\n\n", "{text} [/INST]", " {text}</s>"),
    "mistral-v3": _instruct("[INST] ", "{text}\n\n", "{text}[/INST]", " {trimmed}</s>"),
    "mistral-v3-tekken": _instruct("[INST]", "{text}\n\n", "{text}[/INST]", "{text}</s>"),
    "mistral-v7": TurnLayout(
        "[SYSTEM_PROMPT] {text}[/SYSTEM_PROMPT]", "[INST] {text}[/INST]", " {text}</s>"
    ),
    "mistral-v7-tekken": TurnLayout(
        "[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]", "[INST]{text}[/INST]", "{text}</s>"
    ),
    "monarch": _uniform("{role}\n{text}</s>\n", between="<s>", reply="<s>assistant\n"),
    "openchat": TurnLayout(
        "{text}<|end_of_turn|>",
        "GPT4 Correct User: {text}<|end_of_turn|>",
        "GPT4 Correct Assistant: {text}<|end_of_turn|>",
        "GPT4 Correct Assistant:",
    ),
    "orion": TurnLayout("", "Human: {text}\n\nAssistant: </s>", "{text}</s>"),
    "pangu-embedded": _uniform(
        "[unused9]{role}：{text}[unused10]",
        ("系统", "用户", "助手"),
        default_system="[unused9]系统：[unused10]",
    ),
    "phi3": _uniform("<|{role}|>\n{text}<|end|>\n"),
    "phi4": _uniform("<|im_start|>{role}<|im_sep|>{text}<|im_end|>"),
    "rwkv-world": _uniform(
        "{role}: {trimmed}\n\n", ("System", "User", "Assistant"), reply="Assistant:"
    ),
    "seed_oss": _uniform(
        "<seed:bos>{role}\n{text}<seed:eos>", assistant="<seed:bos>assistant\n{trimmed}<seed:eos>"
    ),
    "smolvlm": TurnLayout(
        "{text}\n\n",
        "User: {text}<end_of_utterance>\n",
        "Assistant: {text}<end_of_utterance>\n",
        "Assistant:",
        start="<|im_start|>",
    ),
    "solar-open": _uniform("<|begin|>{role}<|content|>{text}<|end|>", reply="<|begin|>assistant"),
    "vicuna": TurnLayout("{text}\n\n", *_VICUNA),
    "vicuna-orca": TurnLayout("SYSTEM: {text}\n", *_VICUNA),
    "yandex": TurnLayout(
        "", " Пользователь: {text}\n\n", " Ассистент: {text}\n\n", " Ассистент:[SEP]"
    ),
    "zephyr": _uniform("<|{role}|>\n{text}<|endoftext|>\n"),
}
