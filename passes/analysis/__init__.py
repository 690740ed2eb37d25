"""Analyses that several stages share. They read IR, and never change it."""
