"""Whether a port gives the same data as the code that it replaces."""
