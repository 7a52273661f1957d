"""Signals reach each rank at another moment. These modules have all ranks act on one between the same two batches."""
