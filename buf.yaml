version: v2
modules:
  - path: protos
lint:
  use: [STANDARD]
  # Shared types are deliberate: a stream takes its unary twin's request, and control calls answer alike.
  except: [RPC_REQUEST_RESPONSE_UNIQUE, RPC_REQUEST_STANDARD_NAME, RPC_RESPONSE_STANDARD_NAME]
breaking:
  use: [FILE]
  ignore: [protos/shoal/v1/cluster.proto] # It is spoken only between services of one version.
