"""The models behind one gateway: each with its fleet, its version and its adapters."""
