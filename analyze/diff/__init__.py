"""Compares two recordings row by row.

`recording` loads a run, `align` pairs rows, `measure` sizes their differences, `floor` says what rounding explains,
`departures` finds what it does not, and `result` puts that into findings.
"""
