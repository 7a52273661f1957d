"""The partitioner: parameters as sharded tensors, their chunks, the device cache and the gradients."""
