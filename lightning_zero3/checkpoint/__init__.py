"""Sharded tensors to ordinary checkpoint files, and back."""
