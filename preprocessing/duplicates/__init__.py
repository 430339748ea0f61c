"""Finding near-duplicates with MinHash."""
