"""Prints CUDA-C, with inline PTX for single instructions."""
