"""The stages of `make gpu-check` that use the GPU. Each prints its part of the report."""
