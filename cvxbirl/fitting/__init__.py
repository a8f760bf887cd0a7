"""`fit`, the named methods, and what a fit can tell."""
