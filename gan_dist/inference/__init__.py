"""Using a trained run: generating, translating and exporting."""
