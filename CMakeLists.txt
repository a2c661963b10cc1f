cmake_minimum_required(VERSION 3.20)
project(hangsafe LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(gettid unistd.h HAS_GETTID)
if(NOT HAS_GETTID)
  add_compile_options(-include ${CMAKE_SOURCE_DIR}/csrc/old_glibc.h)
endif()

file(GLOB core CONFIGURE_DEPENDS csrc/journal/*.cpp csrc/graph/*.cpp csrc/watchdog/*.cpp csrc/engine/*.cpp)
file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
file(GLOB agent CONFIGURE_DEPENDS csrc/agent/*.cpp)
file(GLOB explore CONFIGURE_DEPENDS csrc/explore/*.cpp)
file(GLOB recorder CONFIGURE_DEPENDS csrc/recorder/*.cpp)
file(GLOB journal CONFIGURE_DEPENDS csrc/journal/*.cpp)

# The agent and the explorer read CPython's insides. Any other Python gets only what its public API allows, as
# hangsafe/_base/pythons.py expects.
if(Python_VERSION VERSION_GREATER_EQUAL 3.16 OR Python_SOABI MATCHES "^cpython-[0-9]+t")
  add_compile_definitions(HANGSAFE_UNKNOWN_PYTHON)
  set(agent "")
  set(explore "")
endif()

# The CUDA recorder is part of the module, and of a library for programs without it.
add_library(recorder OBJECT ${recorder})
add_library(hangsafe_recorder MODULE ${journal} csrc/recorder/standalone/host.cpp)
target_link_libraries(hangsafe_recorder PRIVATE recorder Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(hangsafe_recorder PRIVATE LINKER:--gc-sections
                    LINKER:--version-script=${CMAKE_SOURCE_DIR}/csrc/recorder/standalone/exports.map)
# Loading the system's C++ library into a program could shadow a newer one that it brings itself.
include(CheckLinkerFlag)
check_linker_flag(CXX -static-libstdc++ HAS_STATIC_LIBSTDCXX)
if(HAS_STATIC_LIBSTDCXX)
  target_link_options(hangsafe_recorder PRIVATE -static-libstdc++)
endif()

# A job finds this one as libcuda.so.1, and through it the real driver under the name of the empty library.
add_library(hangsafe_driver SHARED csrc/recorder/front/driver_name.cpp)
add_library(hangsafe_front MODULE csrc/recorder/front/front.cpp)
target_compile_definitions(hangsafe_front PRIVATE HANGSAFE_DRIVER="$<TARGET_FILE_NAME:hangsafe_driver>"
                                                  HANGSAFE_STANDALONE="$<TARGET_FILE_NAME:hangsafe_recorder>")
target_compile_options(hangsafe_front PRIVATE -fno-exceptions)
target_link_libraries(hangsafe_front PRIVATE -Wl,--no-as-needed hangsafe_driver -Wl,--as-needed ${CMAKE_DL_LIBS})
target_link_options(hangsafe_front PRIVATE LINKER:-soname,libcuda.so.1 LINKER:-z,nodelete)

foreach(target recorder hangsafe_recorder hangsafe_front)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON
                                             UNITY_BUILD_BATCH_SIZE 0 SKIP_BUILD_RPATH ON)
  target_include_directories(${target} PRIVATE csrc)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
endforeach()

# NO_EXTRAS keeps the symbols for profilers. Installing strips them, unless `-C install.strip=false` is given to pip.
pybind11_add_module(_native NO_EXTRAS ${core} ${bindings} ${agent})
target_include_directories(_native PRIVATE csrc)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE recorder Threads::Threads)

# Parsing headers is most of the build, so each group is compiled as one unit.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${core} PROPERTIES UNITY_GROUP core)
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)
set_source_files_properties(${agent} PROPERTIES UNITY_GROUP agent)

install(TARGETS _native hangsafe_front hangsafe_recorder LIBRARY DESTINATION hangsafe)

# A module of its own, so that only `hangsafe explore` and `replay` load it.
if(explore)
  pybind11_add_module(_scheduler NO_EXTRAS ${explore})
  target_include_directories(_scheduler PRIVATE csrc)
  target_compile_options(_scheduler PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  target_link_libraries(_scheduler PRIVATE Threads::Threads)
  set_target_properties(_scheduler PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  install(TARGETS _scheduler LIBRARY DESTINATION hangsafe/_explore)
endif()

install(FILES hangsafe/_record/agent/boot/hangsafe.pth DESTINATION . OPTIONAL)
install(DIRECTORY repro/ DESTINATION hangsafe_watchdog/repro/cases
        FILES_MATCHING PATTERN "*.py" PATTERN "__pycache__" EXCLUDE)
