"""Error rates, error analysis and the report's examples."""
