"""Keeps the tensors that forward saves for backward in host memory, until backward comes to them."""
