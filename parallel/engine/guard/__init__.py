"""The guard: at every call, it marks split activations and raises for an op that would mix the ranks' parts."""
