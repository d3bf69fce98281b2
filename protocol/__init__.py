"""What crosses the socket between the gateway and its workers."""
