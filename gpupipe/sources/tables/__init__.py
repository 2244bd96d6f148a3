"""Images that lie in the cells of a table, or in the rows of a sequence."""
