"""Corpus formats, one a file. A reader turns a text file into documents, and a document is a list of paragraphs."""
