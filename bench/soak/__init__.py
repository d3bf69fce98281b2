"""Mixed clients against a pool whose processes keep being killed."""
