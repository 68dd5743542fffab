"""`tapreport watch`: the report's checks on a folder that is being written."""
