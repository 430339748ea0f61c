"""A corpus's files and documents: finding, dividing, splitting and counting them."""
