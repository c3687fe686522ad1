"""Replays a trace through the real gateway, scheduler and cache. Only the device is modelled."""
