"""How a reward becomes behaviour, with derivatives."""
