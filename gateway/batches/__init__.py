"""Runs the lines of stored batches, in the capacity that live requests leave."""
