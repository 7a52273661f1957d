"""Binds a module's parameters to shards, while it is built or when a run starts."""
