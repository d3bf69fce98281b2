"""Background responses."""

from gateway.http.exchange import Route
from gateway.routes.call import Call, Service


async def continue_responses(service: Service) -> None:
    """Take over the background responses that no living node holds, until cancelled."""


ROUTES: tuple[Route[Call], ...] = ()
