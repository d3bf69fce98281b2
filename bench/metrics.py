"""Read a server's Prometheus metrics."""

from prometheus_client.parser import text_string_to_metric_families

from bench.processes import ServerProcess


def read_metric(server: ServerProcess, name: str) -> list[float]:
    """Return the value of each series with this name."""
    families = text_string_to_metric_families(server.get("/metrics"))
    return [each.value for family in families for each in family.samples if each.name == name]
