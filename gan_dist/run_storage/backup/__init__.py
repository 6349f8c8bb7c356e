"""A copy of a run folder in object storage. `plan.py` decides what moves between the two."""
