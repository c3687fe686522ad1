"""Bookkeeping of the KV cache: which slot holds what. Nothing here touches a tensor."""
