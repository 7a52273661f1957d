"""The tiers of memory, and copies between them. Only this folder makes streams and events."""
