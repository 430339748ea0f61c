"""Where a job runs, and what lets it resume: runners, journal, scratch space and disk."""
