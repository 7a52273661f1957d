"""The sharded form of a checkpoint: a folder in which each rank writes its own shards."""
