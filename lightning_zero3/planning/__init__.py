"""Decides, while the model trains, how much of it stays on the device."""
