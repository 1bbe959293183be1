"""The working tree and a base revision in two pytest processes, of which one runs at a time.

candidate: Leader, BasePytest               base: Follower
           -- Start(test, case, goal) -->   sets the test up, and runs it up to the goal
           <-- Reply ---------------------
           -- Goal (rounds, or slices) -->  goes on, calling the test again if need be
           <-- Reply ---------------------
           -- None ---------------------->  lets the test end, and tears it down
"""
