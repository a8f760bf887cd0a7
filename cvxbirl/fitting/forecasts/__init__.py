"""What a fitted agent does, in the fitted model or another."""
