"""The device half: the warp, its targets, the two engines and their placement."""
