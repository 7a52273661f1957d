"""What `lightning-zero3 plan` works out: memory and time from a model's shape, its training and the hardware."""
