"""The ranks: their process groups, their control messages, and waits that always end."""
