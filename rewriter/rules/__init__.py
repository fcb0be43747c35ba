"""One rule a file. Each has `apply(editor)` and opens with its before and after."""
