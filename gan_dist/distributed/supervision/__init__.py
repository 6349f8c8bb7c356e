"""Keeping a job alive or ending it cleanly: signals, the watchdog, failures and restarts."""
