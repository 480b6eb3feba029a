"""The public gRPC API. `make proto` writes the two `_pb2` modules from twinpool.proto."""
