"""What a job tells about its corpus: the report, its funnel, and the samples of what was dropped."""
