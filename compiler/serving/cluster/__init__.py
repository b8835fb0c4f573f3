"""What runs on Ray: the server's replicas, and batch jobs."""
