"""Rewrites that change no result: canonicalization, CSE and DCE."""
