"""The release of kvmesh."""

VERSION = "0.1.0"
