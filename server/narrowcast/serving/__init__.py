"""Signature binding, queues, batching and the predictor pool. Knows no transport."""
