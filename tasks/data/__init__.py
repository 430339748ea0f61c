"""A task's examples, from a table's columns to the model's rows."""
