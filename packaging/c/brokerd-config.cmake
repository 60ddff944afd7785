# For find_package(brokerd): the targets brokerd::brokerd and brokerd::static.
if(TARGET brokerd::brokerd)
  return()
endif()

# The real path, because /lib may be a link to /usr/lib, and /include is none.
get_filename_component(_brokerd_lib "${CMAKE_CURRENT_LIST_DIR}/../.." REALPATH)
get_filename_component(_brokerd_include "${_brokerd_lib}/@UP@/include" ABSOLUTE)

add_library(brokerd::brokerd SHARED IMPORTED)
set_target_properties(brokerd::brokerd PROPERTIES
  IMPORTED_LOCATION "${_brokerd_lib}/@SONAME@"
  IMPORTED_SONAME "@SONAME@"
  INTERFACE_INCLUDE_DIRECTORIES "${_brokerd_include}")

add_library(brokerd::static STATIC IMPORTED)
set_target_properties(brokerd::static PROPERTIES
  IMPORTED_LOCATION "${_brokerd_lib}/libbrokerd.a"
  INTERFACE_INCLUDE_DIRECTORIES "${_brokerd_include}"
  INTERFACE_LINK_LIBRARIES "pthread;dl;m")

unset(_brokerd_lib)
unset(_brokerd_include)
