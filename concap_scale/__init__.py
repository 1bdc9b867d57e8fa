"""The conceptual capacity of a neural network, measured on its whole training set."""
