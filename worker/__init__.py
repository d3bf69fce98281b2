"""Everything that runs a model: settings, the launcher, the slot loop and the engine."""
