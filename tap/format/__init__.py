"""What is on disk: the records, their fingerprints and their hashes. docs/format.md is the specification."""
