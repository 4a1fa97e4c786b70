"""The database and the blob store. A blob is always written before the row that names it."""
