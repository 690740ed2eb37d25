"""The CUDA runtime: NVRTC and the driver through cuda.bindings, and memory and streams through CuPy or torch."""
