"""Opening and writing users' files. Never imports torch."""
