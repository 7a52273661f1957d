"""Builds the parts of one run and drives them. It knows no Lightning."""
