"""The sharded tensor: a tensor subclass without storage. It knows nothing of ranks or tiers."""
