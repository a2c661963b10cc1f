cmake_minimum_required(VERSION 3.20)
project(hangsafe LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB core CONFIGURE_DEPENDS csrc/journal/*.cpp csrc/graph/*.cpp csrc/watchdog/*.cpp csrc/engine/*.cpp)
file(GLOB bindings CONFIGURE_DEPENDS csrc/bindings/*.cpp)
file(GLOB agent CONFIGURE_DEPENDS csrc/agent/*.cpp)

# NO_EXTRAS keeps the symbols, which name the frames of native stacks in reports.
pybind11_add_module(_native NO_EXTRAS ${core} ${bindings} ${agent})
target_include_directories(_native PRIVATE csrc)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE Threads::Threads)

# Parsing headers is most of the build, so each group is compiled as one unit.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${core} PROPERTIES UNITY_GROUP core)
set_source_files_properties(${bindings} PROPERTIES UNITY_GROUP bindings)
set_source_files_properties(${agent} PROPERTIES UNITY_GROUP agent)

install(TARGETS _native LIBRARY DESTINATION hangsafe)

# A module of its own, so that only `hangsafe explore` and `replay` load it.
file(GLOB explore CONFIGURE_DEPENDS csrc/explore/*.cpp)
pybind11_add_module(_scheduler NO_EXTRAS ${explore})
target_include_directories(_scheduler PRIVATE csrc)
target_compile_options(_scheduler PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_scheduler PRIVATE Threads::Threads)
set_target_properties(_scheduler PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS _scheduler LIBRARY DESTINATION hangsafe/_explore)

install(FILES hangsafe/_record/agent/boot/hangsafe.pth DESTINATION . OPTIONAL)
install(DIRECTORY repro/ DESTINATION hangsafe_watchdog/repro/cases
        FILES_MATCHING PATTERN "*.py" PATTERN "__pycache__" EXCLUDE)
