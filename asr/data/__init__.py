"""From manifests to checked utterances and padded batches."""
