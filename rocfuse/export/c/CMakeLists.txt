# From another project: add_subdirectory(this folder), and link to @NAME@.
cmake_minimum_required(VERSION 3.16)
project(@NAME@ LANGUAGES C)

# All the models in one program share this.
if(NOT TARGET rocfuse_runtime)
  find_package(Threads REQUIRED)
  add_library(rocfuse_runtime STATIC rocfuse.c)
  target_compile_features(rocfuse_runtime PUBLIC c_std_11)
  target_link_libraries(rocfuse_runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  set_target_properties(rocfuse_runtime PROPERTIES POSITION_INDEPENDENT_CODE ON)
endif()

add_library(@NAME@ STATIC @NAME@.c @NAME@_code.c)
target_include_directories(@NAME@ PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(@NAME@ PUBLIC rocfuse_runtime)
set_target_properties(@NAME@ PROPERTIES POSITION_INDEPENDENT_CODE ON)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  add_executable(example example.c)
  target_link_libraries(example PRIVATE @NAME@)
  target_compile_features(example PRIVATE c_std_11)
endif()
