"""Opens the model and the arrays that the user gave, checks them, and gives their values to the run."""
