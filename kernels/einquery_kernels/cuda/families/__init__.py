"""The host side of each kernel family: its `VARIANTS`, its launch code and, for contractions, its `plans`."""
