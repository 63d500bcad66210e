# Links jitops' attention and RoPE, as a C++ framework would. docs/cxx-library.md has the commands.
cmake_minimum_required(VERSION 3.18)
project(attention_example LANGUAGES CXX)

find_package(fused CONFIG REQUIRED)  # from `jitops export --cxx --name fused`

add_executable(attention_example main.cpp)
target_link_libraries(attention_example PRIVATE fused::fused)
set_target_properties(attention_example PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(TARGETS attention_example DESTINATION bin)

# The library needs no toolkit. The example takes its memory and its stream from one.
set(GPU "" CACHE STRING "cuda or hip. Left empty, the example runs on the CPU.")
set(GPU_ROOT "" CACHE PATH "The toolkit's folder, if it is not in the usual place")
if(GPU STREQUAL "cuda")
  find_path(GPU_HEADERS cuda_runtime_api.h HINTS "${GPU_ROOT}" /usr/local/cuda PATH_SUFFIXES include REQUIRED)
  find_library(GPU_RUNTIME cudart_static HINTS "${GPU_ROOT}" /usr/local/cuda PATH_SUFFIXES lib64 lib REQUIRED)
  target_compile_definitions(attention_example PRIVATE WITH_CUDA)
elseif(GPU STREQUAL "hip")
  find_path(GPU_HEADERS hip/hip_runtime_api.h HINTS "${GPU_ROOT}" /opt/rocm PATH_SUFFIXES include REQUIRED)
  find_library(GPU_RUNTIME amdhip64 HINTS "${GPU_ROOT}" /opt/rocm PATH_SUFFIXES lib REQUIRED)
  target_compile_definitions(attention_example PRIVATE WITH_HIP __HIP_PLATFORM_AMD__)
  set_target_properties(attention_example PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
elseif(GPU)
  message(FATAL_ERROR "GPU must be cuda, hip or empty, not ${GPU}")
endif()
if(GPU)
  target_include_directories(attention_example SYSTEM PRIVATE "${GPU_HEADERS}")
  target_link_libraries(attention_example PRIVATE "${GPU_RUNTIME}" ${CMAKE_DL_LIBS} rt pthread)
endif()
