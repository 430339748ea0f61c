"""Loading, running and training tokenizers."""
