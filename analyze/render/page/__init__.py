"""The parts of the HTML page, as plain data for its template."""
