"""Reading audio, and computing features."""
