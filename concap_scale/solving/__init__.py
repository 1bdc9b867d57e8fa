"""The one engine for stage 3. Runs and analyses ask it for entropies, and it keeps their checkpoints."""
