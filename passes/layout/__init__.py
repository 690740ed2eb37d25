"""Chooses how operands are stored, and splits long reductions, so that the fastest schedules apply."""
