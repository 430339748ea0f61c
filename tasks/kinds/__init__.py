"""Each kind of task: its reader, decoding and scores."""
