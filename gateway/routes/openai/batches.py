"""Routes."""

from gateway.http.exchange import Route
from gateway.routes.call import Call

ROUTES: tuple[Route[Call], ...] = ()
