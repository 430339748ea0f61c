"""The work that Beam's workers do, and the pipeline that runs it."""
