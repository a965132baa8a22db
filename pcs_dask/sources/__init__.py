"""Images and external arrays as partitioned sources of rows."""
