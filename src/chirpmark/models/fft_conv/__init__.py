"""The convolution block on a CPU: Numba kernels vectorized over the 32 channels."""
