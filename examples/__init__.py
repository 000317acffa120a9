"""Programs that use the servers, each runnable by itself."""
