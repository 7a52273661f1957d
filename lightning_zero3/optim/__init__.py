"""The offload optimizer: makes the user's own optimizer object work on shards."""
