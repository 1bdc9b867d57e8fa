"""The plan, and the runner that strings the three stages together."""
