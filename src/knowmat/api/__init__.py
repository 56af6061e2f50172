"""`KnowledgeMatrix`, its sources of J, and the functions that make one."""
