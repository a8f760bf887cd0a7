"""Array types, sparse factors and thread limits."""
