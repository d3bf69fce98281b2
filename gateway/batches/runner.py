"""The loop that runs batches."""

from gateway.routes.call import Service


async def run_batches(service: Service) -> None:
    """Run the lines of unfinished batches, until cancelled."""
