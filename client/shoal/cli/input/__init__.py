"""What commands read: flags, text files and JSON records."""
