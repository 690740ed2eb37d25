"""The OpenCL runtime, on PyOpenCL."""
