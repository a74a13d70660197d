"""The HTTP APIs, over the same `FrontDoor` as gRPC. `shoal.apis` declares their bodies and replies."""
