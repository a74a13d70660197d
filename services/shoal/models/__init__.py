"""What a checkpoint holds, and the one decoder that runs it."""
