"""A chat template bound to a model's default variables."""

from typing import Any

from gateway.chat import variables
from gateway.chat.samples import ANSWER, ASSISTANT, QUESTION, USER, Entry, SampleRenderer
from gateway.chat.template import Template
from protocol.model import VocabularyInfo

# TranslateGemma reads these from a text part. The default is llama-server's.
LANGUAGES = {"source_lang_code": "en-GB", "target_lang_code": "en-GB"}

_SYSTEM = "zSystem"
_SAMPLES = {
    "user": (QUESTION, [USER]),
    "assistant": (ANSWER, [USER, ASSISTANT, USER]),
    "system": (_SYSTEM, [{"role": "system", "content": _SYSTEM}, USER]),
}


class BoundTemplate:
    """Renders a template, with each message's content as a string or as parts, as it requires."""

    def __init__(self, template: Template, vocabulary: VocabularyInfo) -> None:
        self._template = template
        self._vocabulary = vocabulary
        self._wants_functions = variables.wants_functions(template.source)
        self._languages = LANGUAGES if "source_lang_code" in template.source else {}
        self._in_parts: set[str] = set()  # the roles whose content must be a list of parts
        self.takes_strings = self._writes_text("user")
        self.takes_parts = self._writes_text("user", in_parts=True)
        for role in _SAMPLES:
            if not self._writes_text(role) and self._writes_text(role, in_parts=True):
                self._in_parts.add(role)

    def __call__(self, given: dict[str, Any]) -> str:
        given = variables.defaults(self._vocabulary) | given
        if self._wants_functions:
            given = variables.functions(given["tools"]) | given
        if self._in_parts:
            given["messages"] = [
                self._as_parts(entry, given) if entry["role"] in self._in_parts else entry
                for entry in given["messages"]
            ]
        return self._template.render(given)

    def _writes_text(self, role: str, in_parts: bool = False) -> bool:
        """Return whether the template writes this role's text, and not the `repr` of a list."""
        text, entries = _SAMPLES[role]
        if in_parts:
            entries = [self._as_parts(e, {}) if e["role"] == role else e for e in entries]
        prompt = SampleRenderer(self).prompt(*entries)
        return text in prompt and not any(f"{text}{mark}" in prompt for mark in "'\"")

    def _as_parts(self, entry: Entry, given: dict[str, Any]) -> Entry:
        text = entry["content"]
        if not isinstance(text, str):
            return entry
        codes = {
            name: entry.get(name) or given.get(name, default)
            for name, default in self._languages.items()
        }
        return entry | {"content": [{"type": "text", "text": text, **codes}]}
