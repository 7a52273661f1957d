"""Measurements. A regular package, so that no installed one of the same name can shadow it."""
