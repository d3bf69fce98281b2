"""Decode clients' image and audio files into pixels and samples."""
