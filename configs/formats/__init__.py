"""Every file format that we read or write."""
