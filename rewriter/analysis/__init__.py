"""What can be proven or estimated about a graph. Nothing here changes one."""
