"""One file per command, with its `add_arguments` and `run`. `__main__.py` lists them."""
