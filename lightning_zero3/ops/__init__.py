"""Kernels: C++ for the CPU, Triton for the GPU, and a torch reference for each."""
