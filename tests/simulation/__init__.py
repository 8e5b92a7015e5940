"""Runs the real client code on simulated storage, clocks and threads."""
