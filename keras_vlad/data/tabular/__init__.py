"""Reading tables: cells, column names and dates."""
