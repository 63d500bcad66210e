"""jitops in other frameworks. Each is optional, and is imported only with its integration."""
