"""The server: the Open Inference Protocol, with the state of each sequence kept in a durable store."""
