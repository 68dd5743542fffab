"""`tapreport compare`: one row of two dumps. It imports torch."""
