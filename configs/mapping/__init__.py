"""The arithmetic of ranks behind a `Mapping`."""
