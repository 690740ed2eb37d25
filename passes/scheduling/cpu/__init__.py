"""Schedules for targets with one thread per workgroup: vectorized loop nests, with no barriers."""
