"""`dflash-train bench`: the speed-up that a drafter gives in a real engine.

The engine is a child process, and it alone loads the target.
"""
