"""The parts of tokenizing that are done in NumPy, for many words at once."""
