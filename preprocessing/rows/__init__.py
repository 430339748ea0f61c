"""From a document's tokens to rows: chunks, pairs and masks."""
