"""Hidden types of expert."""
