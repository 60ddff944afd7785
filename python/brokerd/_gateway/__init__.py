"""Serves the KServe v2 gRPC inference protocol, as Triton does, in front of services."""
