# The last step of installing. It copies the libraries that `plugin` needs into `bundle`, and then
# seals the bundle. A host takes no part of it until the seal matches.

# These come from the machine that runs the plugin: a process has one C and C++ runtime, and a driver
# must match its kernel module.
set(from_the_system
  "^(ld-linux|lib(c|m|mvec|dl|rt|pthread|gcc_s|stdc\\+\\+|cuda|OpenCL|[a-z]+san)\\.so)"
  "^(api-ms-|ext-ms-|kernel32|msvcrt|ucrtbase|nvcuda|opencl)")
if(for_windows)
  set(CMAKE_GET_RUNTIME_DEPENDENCIES_PLATFORM windows+pe)
  set(CMAKE_GET_RUNTIME_DEPENDENCIES_TOOL objdump)
endif()
file(GET_RUNTIME_DEPENDENCIES
  MODULES "${plugin}"
  RESOLVED_DEPENDENCIES_VAR needed
  PRE_EXCLUDE_REGEXES ${from_the_system}
  POST_EXCLUDE_REGEXES "[Ss]ystem32")
foreach(library IN LISTS needed)
  # The copy has the name that it is linked by, and the bytes of whatever that name leads to.
  get_filename_component(name "${library}" NAME)
  get_filename_component(file "${library}" REALPATH)
  file(INSTALL "${file}" DESTINATION "${bundle}/${libraries}" RENAME "${name}")
endforeach()

file(GLOB_RECURSE files RELATIVE "${bundle}" "${bundle}/*")
set(sums "")
foreach(file IN LISTS files)
  file(SHA256 "${bundle}/${file}" sum)
  string(APPEND sums "${sum}  ${file}\n")
endforeach()
file(WRITE "${bundle}/SHA256SUMS" "${sums}")
