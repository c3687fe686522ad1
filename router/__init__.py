"""The gateway: HTTP dialects, tokenising, choosing a group, streaming and failover."""
