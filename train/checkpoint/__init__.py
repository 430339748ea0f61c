"""Writing, finding and exporting checkpoints, and starting from another model."""
