"""What the kernels share with their launch code."""

PIECE = 32  # entries that one thread reduces, in order
LANE_CELLS = 8
TILE = 32 * LANE_CELLS  # entries that a warp of the `segment_tiles` kernel holds at once
TILE_BYTES = 8 * (TILE + TILE // 16)  # with a gap after each 16, so that pieces of that length start in other banks
