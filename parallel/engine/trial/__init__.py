"""The trial run: a stand-in of the model shows whether its code is right on split activations, before it is changed."""
