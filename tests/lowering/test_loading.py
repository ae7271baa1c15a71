import subprocess
import sys

# Small mappings are left only single pages, three gigabytes apart, so a kernel's code and its constants land
# far from each other.
SCATTERED = """
import ctypes, mmap, torch
from ipu_dynamo.lowering.llvm import code

libc = ctypes.CDLL(None)
libc.mmap.restype, libc.munmap.argtypes = ctypes.c_size_t, (ctypes.c_size_t, ctypes.c_size_t)
libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
GAP, load = 3 << 30, code.Code.place

def reserve(size):
    return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

def load_scattered(*args):
    start = reserve(8 * GAP)
    for size in (1 << bits for bits in range(30, 11, -1)):
        while reserve(size) > start:
            pass
    for number in range(1, 8):
        libc.munmap(start + number * GAP, mmap.PAGESIZE)
    load(*args)

code.Code.place = load_scattered
x = torch.randn(100)
torch.testing.assert_close(torch.compile(torch.erf, backend="ipu")(x), x.erf())
"""


def test_a_kernel_loads_into_a_fragmented_address_space():
    result = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
