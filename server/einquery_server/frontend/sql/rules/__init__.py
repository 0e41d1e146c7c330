"""One rule a file. Each takes frames to a frame, or declines."""
