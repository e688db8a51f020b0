"""A region keeps its pages when the program drops them. That needs hooks, which depend on the code of libc."""

import mmap
import os

import anyverbs

domain = anyverbs.ProtectionDomain(anyverbs.Device())
completions = anyverbs.CompletionQueue(domain.device)
loop = anyverbs.QueuePair(domain, completions)
loop.connect(loop.address)

page, fetched = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE), bytearray(4)
page[:4] = b"kept"
region = anyverbs.MemoryRegion(domain, page, anyverbs.Access.REMOTE_READ)
page.madvise(mmap.MADV_DONTNEED)
loop.post(anyverbs.Work.read(anyverbs.MemoryRegion(domain, fetched), region.remote()))
completions.next(30).check()
print(os.confstr("CS_GNU_LIBC_VERSION"), fetched.decode())
