"""Launch code for the kernels that use Hopper's warpgroup matrix instructions."""
