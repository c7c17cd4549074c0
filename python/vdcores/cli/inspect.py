"""Print a step's program, with its bytes and balance, for any named machine."""
