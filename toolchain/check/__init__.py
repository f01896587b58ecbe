"""Finds races and deadlocks between the programs of several ranks, on an instrumented CPU build."""
