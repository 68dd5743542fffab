"""The cache ledger: who wrote each cache row and recurrent state, and whether it is still what they wrote.

`auditor` runs on the engine's thread, chooses rows and has the device hash them. `ledger` runs on the writer's
thread, keeps the books and compares. Each has its own copy of the block `tables`, kept in step by `Changes`.
"""
