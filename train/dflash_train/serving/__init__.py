"""`dflash-train bench`: the speed-up that a drafter gives in llama.cpp, vLLM or SGLang. Start at `bench`.

The engine is a child process, and it alone loads the target.
"""
