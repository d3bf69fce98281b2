"""The HTTP routes. A dialect turns JSON into a request, and events back into JSON."""
