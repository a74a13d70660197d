"""How services listen and call: gRPC and HTTP servers, TLS, and the streams between services."""
