"""The capacity paper's experiments, and the demo."""
