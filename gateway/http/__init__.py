"""The HTTP layer: access, bodies, errors, limits, SSE and the request log. It knows no model."""
