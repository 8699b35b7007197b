"""From a recipe and its edits to the config that a speech run stores."""
