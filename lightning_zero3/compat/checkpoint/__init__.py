"""Reads the folders that DeepSpeed saves, as ordinary Lightning checkpoints."""
