"""The built-in models. Each uses only what a user's own model may use."""
