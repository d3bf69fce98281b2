"""The HTTP side: JSON in, typed tasks out, and back. It never loads the native library."""
