# cmake -B build && cmake --build build && cmake --install build
#
# The last step writes the bundle dist/@ID@.hotbay. With `--prefix DIR` it goes into DIR instead.
cmake_minimum_required(VERSION 3.18)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "")
endif()
project(@CRATE@ CXX)
if(CMAKE_INSTALL_PREFIX_INITIALIZED_TO_DEFAULT)
  set(CMAKE_INSTALL_PREFIX "${PROJECT_SOURCE_DIR}/dist" CACHE PATH "" FORCE)
endif()

add_library(plugin MODULE backend.cpp)
# Link the vendor's libraries here. The bundle gets a copy of each.
target_link_libraries(plugin PRIVATE)
target_compile_features(plugin PRIVATE cxx_std_17)
target_compile_options(plugin PRIVATE -Wall -Wextra -Wno-unused-parameter)
set_target_properties(plugin PROPERTIES
  OUTPUT_NAME @CRATE@
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON)

if(WIN32)
  set(libraries .)
  set_target_properties(plugin PROPERTIES PREFIX "")
  target_link_options(plugin PRIVATE -static)
else()
  set(libraries lib)
  # Two builds are loaded side by side in a swap. Without these, the loader would give the second
  # the statics of the first one's inline functions and templates, and could unload neither.
  target_compile_options(plugin PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
  target_link_options(plugin PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map")
  # A missing function is an error now, not at loading. The older kind of run path also serves the
  # libraries' own needs, and comes before LD_LIBRARY_PATH.
  target_link_options(plugin PRIVATE LINKER:-z,defs LINKER:--disable-new-dtags)
  set_target_properties(plugin PROPERTIES
    INSTALL_RPATH "$ORIGIN/lib"
    LINK_DEPENDS "${PROJECT_SOURCE_DIR}/exports.map")
endif()

set(bundle @ID@.hotbay)
install(CODE "
  set(bundle \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${bundle}\")
  set(plugin \"$<TARGET_FILE:plugin>\")
  set(libraries \"${libraries}\")
  set(CMAKE_OBJDUMP \"${CMAKE_OBJDUMP}\")
  set(for_windows \"${WIN32}\")
  file(REMOVE_RECURSE \"\${bundle}\")")
install(TARGETS plugin DESTINATION ${bundle})
# Install data here, as in: install(DIRECTORY kernels DESTINATION ${bundle})
install(SCRIPT bundle.cmake)
