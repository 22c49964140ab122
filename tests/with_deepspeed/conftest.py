from importlib import metadata

# TRL 0.14 has the faults, and none of the seams.
collect_ignore = [
    "test_zero.py" if metadata.version("trl").startswith("0.14.") else "test_drift.py"
]
