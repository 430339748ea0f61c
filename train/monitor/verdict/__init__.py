"""Judging a run in plain words. Its metrics say what is wrong, and its settings and state say what can be done."""
