"""Saves sharded tensors as ordinary checkpoint files, and loads them back."""
