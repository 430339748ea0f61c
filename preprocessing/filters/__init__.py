"""Dropping documents before they are tokenized."""
