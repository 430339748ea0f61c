"""Which rows make a step, and how they become a rank's micro-batches."""
