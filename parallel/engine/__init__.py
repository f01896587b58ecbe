"""`parallelize`: each file plans one kind of parallelism, and refuses what cannot work before any step runs."""
