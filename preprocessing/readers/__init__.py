"""Corpus formats, one a file. A file is cut into sections in one cheap pass, and any worker parses a section."""
