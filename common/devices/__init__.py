"""Memory, ordering and replay on each kind of device."""
