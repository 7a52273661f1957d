"""Turns a `ds_config` into our options, the Trainer's settings and notices. Nothing here knows Lightning."""
