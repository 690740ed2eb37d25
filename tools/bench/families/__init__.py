"""More programs of each kind, which have no targets but their peers.

Each module is a family, and lists its `ROWS`. For a row `name` it has the functions `name`, `name_torch` and
`name_jax`, and `name_exactly` where PyTorch's side is not the oracle.
"""
