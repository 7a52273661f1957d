"""One module for each family of system. Its `train(job, recorder)` trains until the recorder ends the process."""
