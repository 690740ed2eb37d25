"""Prints OpenCL C."""
