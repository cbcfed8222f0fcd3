# cmake -S cpp -B build && cmake --build build, or add_subdirectory() this folder and link to `nvinfer`.
cmake_minimum_required(VERSION 3.10)
project(nvinfer C CXX)

if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

add_library(nvinfer SHARED src/core.c src/running.cpp)
set_target_properties(nvinfer PROPERTIES C_STANDARD 99 CXX_VISIBILITY_PRESET hidden)
target_compile_features(nvinfer PUBLIC cxx_std_14)
target_include_directories(nvinfer PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(nvinfer PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_library(nvinfer_plugin SHARED src/empty.c)
target_link_libraries(nvinfer_plugin PUBLIC nvinfer)
