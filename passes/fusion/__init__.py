"""Decides which values are stored, and builds the kernels between them.

`fuse-barriers` plans on index expressions alone (`inlining`, `kernel_merging`, `iteration_space`), and then emits each
kernel once (`node_emitter`).
"""
