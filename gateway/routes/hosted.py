"""Tools that a provider would run itself, such as web search. This server runs none."""

from collections.abc import Mapping

from gateway.http.errors import ApiError, invalid


def check_hosted(hosted: Mapping[str, str], *, beside_functions: bool) -> None:
    """Refuse a request whose only tools are hosted. `hosted` has their types, by field.

    Beside functions they are ignored. Alone, they are what the request is made for, and the model
    would invent their results.
    """
    if hosted and not beside_functions:
        raise hosted_tool_error(*next(iter(hosted.items())))


def hosted_tool_error(field: str, kind: str) -> ApiError:
    advice = "send function tools, and run them yourself"
    return invalid(field, f"the built-in tool {kind[:40]} is not supported; {advice}")
