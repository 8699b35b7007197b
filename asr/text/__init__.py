"""Text normalisation, tokenisers and vocabularies."""
