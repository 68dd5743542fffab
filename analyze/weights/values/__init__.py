"""The checks of values that `verify --scan-finite` and `scan` share."""
