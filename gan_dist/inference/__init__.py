"""Using a trained run: drawing, translating and exporting."""
