"""What a launcher gives a child process, and what a probe answers."""
