"""From a client's file to pixels or samples."""
