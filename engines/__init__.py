"""The bundle format, the graph contract, and the backends that run a graph."""
