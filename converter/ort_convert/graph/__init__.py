"""The model in memory: nodes, types, elements and walks."""
