"""What the gateway and the groups share: identities, hashes, the index, messages, configuration."""
