"""Reading taps and dumps, judging them, and the command line."""
