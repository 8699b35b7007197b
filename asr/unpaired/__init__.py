"""Learning from audio that has no transcript, and from text that has no audio."""
