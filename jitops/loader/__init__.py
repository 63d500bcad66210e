"""From a declaration to a loaded export. It imports no torch."""
