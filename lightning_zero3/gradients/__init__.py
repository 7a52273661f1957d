"""Takes gradients from autograd, averages them over the ranks and sums them over batches."""
