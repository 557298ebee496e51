import kernels

NAME = "tiny-flash" if kernels.FAST else "tiny"
