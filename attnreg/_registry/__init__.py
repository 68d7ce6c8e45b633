"""Finding plugins and asking them questions."""
