"""Send a run to an experiment tracker, from a process of its own that follows the run folder."""
