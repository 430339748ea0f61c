"""The published rules of Gopher, C4 and FineWeb, and the measures that they share."""
