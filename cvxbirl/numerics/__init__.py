"""Array types, sparse factors, implicit matrices, threads and workers. None knows of an MDP."""
