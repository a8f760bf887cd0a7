"""What the data can tell: the default prior, open directions, standard errors and intervals."""
