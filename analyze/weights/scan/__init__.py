"""`tapreport weights scan`."""
