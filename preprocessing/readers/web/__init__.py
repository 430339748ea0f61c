"""Crawls and web pages."""
