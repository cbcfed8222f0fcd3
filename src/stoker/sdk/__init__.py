"""TensorRT's C++ API: writing its headers and libraries, and the process that builds engines for it."""
