"""Pictures. Each function draws on the axes given, or on a new figure, and returns the figure."""
