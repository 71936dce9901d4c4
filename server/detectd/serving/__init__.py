"""The request path: front ends, shared memory, batching workers, and their supervisor."""
