"""Bufferization: the `plan-memory` pass, its liveness analysis and its arena allocator."""
