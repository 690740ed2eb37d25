"""Fuses a host loop into its kernel when each point can run all iterations independently."""
