"""From a request to a finished run: resolve, prepare, plan and loop."""
