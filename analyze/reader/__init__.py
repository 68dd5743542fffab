"""Finds a tap's files, groups them into runs, and streams their records."""
