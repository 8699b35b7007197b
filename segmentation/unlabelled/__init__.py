"""Learning from images that have no masks, by weak-to-strong consistency as in UniMatch V2 (Yang et al., 2025)."""
