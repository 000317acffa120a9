apiVersion: v2
name: splitserve
description: Context and generation servers that serve one language model over gRPC
version: 0.1.0
# For the preStop hook's own sleep.
kubeVersion: ">=1.30.0-0"
