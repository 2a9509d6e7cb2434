# CMake writes this module.
MLX_VERSION: str
COMPILER: str
NANOBIND_VERSION: str
