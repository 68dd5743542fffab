"""Compares two recordings row by row.

`recording` loads a run, `align` pairs rows, `measure` sizes their differences, `tap.noise` says which of them rounding
explains, and `judge` turns the rest into findings.
"""
