"""Find devices, size and place workers, start them, and start them again."""
