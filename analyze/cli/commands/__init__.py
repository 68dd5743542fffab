"""One module for each command. The CLI calls each one's `register(app)`, so they import nothing heavy up front."""
