"""What OpenAI's and Anthropic's batch routes share. gateway/batches runs the lines.

Start with `Intake` (intake.py), which turns the texts of splitting.py into a stored batch.
"""
