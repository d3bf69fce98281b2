"""The errors that preparing a chat raises."""


class ChatError(Exception):
    """A fault in the request or the template. `field` names the request field to change."""

    def __init__(self, message: str, field: str) -> None:
        super().__init__(" ".join(message.split()))
        self.field = field


class TemplateRefusal(ChatError):
    """The template rejected a conversation. It may accept the same one reshaped."""
