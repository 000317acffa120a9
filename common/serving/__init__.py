"""The front-end process: gRPC, validation, text and metrics."""
