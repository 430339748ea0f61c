"""Tables as users save them: CSV and TSV, JSON, Parquet and Arrow."""
