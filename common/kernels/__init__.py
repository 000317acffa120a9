"""The few operations that exist once for each kind of device."""
