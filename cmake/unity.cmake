# Compiles the sources of each of a target's folders as one file, since most of a file's time goes
# into the standard headers. Names must therefore differ within a folder. Those under cpu/ and cuda/
# stay apart, so that the compiler's budget for inlining is their own.
option(TOKENFERRY_UNITY "Compile each folder as one file" ON)

function(unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TOKENFERRY_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  list(FILTER sources EXCLUDE REGEX "/(cpu|cuda)/")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "in_${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
