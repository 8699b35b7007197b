"""The training engine. It knows nothing of audio or images."""
