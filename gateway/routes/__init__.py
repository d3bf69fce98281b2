"""JSON in, JSON out: each route, and each dialect's bodies and replies."""
