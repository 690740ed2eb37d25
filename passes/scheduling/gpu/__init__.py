"""Schedules for targets whose workgroups have many threads."""
