"""The operations on an NVIDIA GPU: Triton kernels and CUDA graphs, checked against the reference at start-up."""
