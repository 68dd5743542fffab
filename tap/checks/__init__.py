"""Rules on one rank's steps. The writer and the report both run them."""
