"""`tapreport weights diff`."""
