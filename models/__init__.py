"""The built-in models. Each uses only the public API, as a user's own model would."""
