"""Serving over HTTP and gRPC, in this process or on Ray, and batch jobs."""
