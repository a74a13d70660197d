"""The command, with connections that age out in a fraction of a second."""

from shoal.rpc import ports

if __name__ == "__main__":
    from shoal.cli.main import main

    ports.CONNECTION_AGE_SECONDS = 0.2
    main()
