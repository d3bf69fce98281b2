"""The one owner of cache memory: on the device, on the host and in slot files."""
