"""Cut the steps of a program into blocks, and run those on one device or several."""
