fuzz_deps = [rig_dep, sidecar_dep, trace_dep]
fuzz_lib = static_library('fuzz', no_faults,
  files('files.cpp', 'fuzz.cpp', 'node.cpp', 'replies.cpp', 'requests.cpp', 'streams.cpp', 'transfers.cpp'),
  override_options: ['optimization=0'], dependencies: fuzz_deps)
fuzz_seeds = executable('kvside-fuzz-seeds', 'seeds.cpp', link_whole: fuzz_lib, dependencies: fuzz_deps)
# Needs clang, and the flags that tools/fuzz gives.
executable('kvside-fuzz', link_whole: fuzz_lib, link_args: '-fsanitize=fuzzer', dependencies: fuzz_deps,
  build_by_default: false)
