"""The speech training loss."""
