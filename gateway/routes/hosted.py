"""Tools that a provider would run itself, such as web search. This server runs none."""

from collections.abc import Mapping

from gateway.http.errors import ApiError, invalid


def pass_over(hosted: Mapping[str, str], *, beside_functions: bool) -> None:
    """`hosted` has their types by field.

    A request with no other tool is made for the sake of that one, and the model would invent its
    results.
    """
    if hosted and not beside_functions:
        raise not_hosted(*next(iter(hosted.items())))


def not_hosted(field: str, kind: str) -> ApiError:
    advice = "send function tools, and run them yourself"
    return invalid(field, f"the built-in tool {kind[:40]} is not supported; {advice}")
