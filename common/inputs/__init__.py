"""What a request may bring beside its tokens: an adapter, embeddings, positions, or an encoder's input."""
