"""Recording, independent of any engine: settings, the record format, fingerprints and the writer."""
