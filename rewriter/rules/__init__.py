"""One rule a file, which opens with its before and after. table.py puts them in order."""
