"""The fuser, which decides where a Compute node ends.

1. `admission` makes a step of each node that a kernel may hold, and `matrices` does so around
   products in 16 bits.
2. `storing` decides which values are computed again by each kernel that needs them, and which
   edges must go through memory.
3. `levels` joins the steps into the largest components that make no cycle. `crowding` looks
   at each, and has more values stored where that makes its kernel faster. `siblings` then joins
   those that read the same wide rows.
4. `regions` cuts those into pieces that one kernel can hold.
5. `gain` says whether a piece is faster than its nodes.
6. `welding` lowers it to a program, and puts a Compute node in its place.
"""
