"""Gets bytes to the disk at its own speed: a zip whose checksums, copies and writes overlap."""
