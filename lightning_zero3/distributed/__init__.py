"""Communication between ranks: process groups, control messages, and waits with a timeout."""
