"""One LAMB update on a flat slice of the weights."""
