"""Runs outlined programs: arrays of other libraries, devices, launch plans and caches."""
