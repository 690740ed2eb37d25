"""The command lines: `gaia` and `gaia-opt`."""
