"""The one table printer and the one figure style, which every command uses."""
