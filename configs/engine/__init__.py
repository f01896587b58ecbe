"""The settings of `parallelize`."""
