"""Turns traces of one function at several sizes into one program with dynamic shapes."""
