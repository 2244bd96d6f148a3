"""Where samples come from: one file a format, each giving a `Source`."""
