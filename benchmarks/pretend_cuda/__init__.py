"""A CUDA device that computes on the CPU, so that the GPU's code path runs where there is no GPU.

It refuses a tensor on the wrong device, and notes every point at which the host would wait for a real one. It says
nothing of speed, memory, NCCL or the order of streams. It leans on private parts of torch, so it needs the pinned one.
"""
