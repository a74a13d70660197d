"""The HTTP port, over the same front door as gRPC. `shoal.apis` has the shapes of its bodies."""
