"""`tapreport selftest`: the recorder on the user's own device, with no engine and no download."""
