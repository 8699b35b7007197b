"""Every field's one declaration: its default, meaning and limits, and what a change of it means to a run."""
