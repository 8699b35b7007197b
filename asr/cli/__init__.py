"""The flags and outputs that the speech commands share."""
