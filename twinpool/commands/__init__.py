"""The commands' flags. Each imports its work only when run, so that mistakes are reported quickly."""
