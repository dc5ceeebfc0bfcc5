"""The code of tools/compare."""
