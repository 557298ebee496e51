"""Prints what the driver and the runtime answer where no GPU is visible."""

import ctypes
import json
import sys

driver = ctypes.CDLL("libcuda.so.1")
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
runtime = ctypes.CDLL(None)  # As a program that links to libcudart finds its functions.
runtime.cudaGetErrorName.restype = runtime.cudaGetErrorString.restype = ctypes.c_char_p
CODES = 0, 1, 2, 3, 4, 100, 101, 201, 400, 500, 600, 712, 713, 801, 999, 12345


def ask(function, *arguments):
    return function(ctypes.byref(ctypes.c_int64()), *arguments)


def driver_calls():
    calls = {
        "cuDriverGetVersion": (),
        "cuDeviceGetCount": (),
        "cuDeviceGet": (0,),
        "cuDeviceGetName": (8, 0),
        "cuDeviceGetAttribute": (75, 0),
        "cuDeviceTotalMem_v2": (0,),
        "cuDevicePrimaryCtxRetain": (0,),
        "cuCtxGetCurrent": (),
        "cuCtxGetDevice": (),
        "cuMemAlloc_v2": (ctypes.c_size_t(8),),
        "cuStreamCreate": (0,),
        "cuModuleLoad": (b"missing",),
    }
    return {name: ask(getattr(driver, name), *rest) for name, rest in calls.items()}


def runtime_calls():
    return {
        "cudaGetDeviceCount": ask(runtime.cudaGetDeviceCount),
        "cudaGetDevice": ask(runtime.cudaGetDevice),
        "cudaMalloc": ask(runtime.cudaMalloc, ctypes.c_size_t(8)),
        "cudaSetDevice": runtime.cudaSetDevice(0),
        "cudaDeviceSynchronize": runtime.cudaDeviceSynchronize(),
        "cudaPeekAtLastError": runtime.cudaPeekAtLastError(),
        "cudaGetLastError": [runtime.cudaGetLastError(), runtime.cudaGetLastError()],
    }


def words(code):
    name, text = ctypes.c_char_p(b"unset"), ctypes.c_char_p(b"unset")
    statuses = (
        driver.cuGetErrorName(code, ctypes.byref(name)),
        driver.cuGetErrorString(code, ctypes.byref(text)),
    )
    by_runtime = runtime.cudaGetErrorName(code), runtime.cudaGetErrorString(code)
    return repr((statuses, name.value, text.value, by_runtime))


def look_up(name):
    function, found = ctypes.c_void_p(), ctypes.c_int(7)
    where, flags = ctypes.byref(function), ctypes.c_uint64(0)
    old = driver.cuGetProcAddress(name, where, 11030, flags)
    new = driver.cuGetProcAddress_v2(name, where, 12000, flags, ctypes.byref(found))
    return old, new, found.value, bool(function)


print(
    json.dumps(
        {
            "before cuInit": driver_calls(),
            "look-ups": [look_up(name) for name in (b"cuInit", b"cuMemAlloc", b"cuNothing")],
            "cuInit": [driver.cuInit(1), driver.cuInit(0), driver.cuInit(0)],
            "after cuInit": driver_calls(),
            "runtime": runtime_calls(),
            "runtime again": runtime_calls(),
            "words": {code: words(code) for code in CODES},
        }
    )
)
