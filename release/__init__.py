"""`./dev release`: builds and tests what users install."""
