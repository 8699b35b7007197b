"""From flags to a config, and from a refusal to a message and an exit status."""
