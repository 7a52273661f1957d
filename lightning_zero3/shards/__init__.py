"""The memory behind sharded tensors: flat buffers in tiers, ordered writes to them, and the cache that fetches."""
