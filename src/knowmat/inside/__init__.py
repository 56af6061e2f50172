"""A trace's layers, heads, biases, cuts and maps. It knows no `KnowledgeMatrix`."""
