"""The file systems behind `Location`: the operating system's for a path, and fsspec's for a URL."""
