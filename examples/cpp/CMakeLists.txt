# stoker sdk DIR && cmake -S . -B build -DCMAKE_PREFIX_PATH=DIR && cmake --build build
cmake_minimum_required(VERSION 3.17)
project(detectors CXX)

find_package(TensorRT REQUIRED)
find_package(CUDAToolkit QUIET)
option(USE_CUDA "Without it, the engines run on the CPU" ${CUDAToolkit_FOUND})

foreach(release 8 10)
  add_executable(detector_${release} detector_${release}.cpp)
  target_compile_definitions(detector_${release} PRIVATE NV_TENSORRT_MAJOR=${release})
  target_link_libraries(detector_${release} TensorRT::TensorRT $<IF:$<BOOL:${USE_CUDA}>,CUDA::cudart,TensorRT::host_cuda>)
endforeach()
