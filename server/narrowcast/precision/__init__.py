"""Lowers a graph, measures the result against fp32 and repairs it. Knows nothing of servers."""
