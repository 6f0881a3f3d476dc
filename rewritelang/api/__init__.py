"""The Python interface; its public names are exported by the package itself."""
