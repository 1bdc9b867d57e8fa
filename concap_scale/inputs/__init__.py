"""The model and the arrays that the user gave, opened, checked and copied into a run."""
