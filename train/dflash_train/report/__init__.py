"""From a sweep or a run to a table, a CSV file and a page."""
