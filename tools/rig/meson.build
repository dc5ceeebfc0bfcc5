rig_inc = [public_inc, src_inc, include_directories('..')]
rig_lib = static_library('rig', files('client.cpp', 'process.cpp', 'sidecar.cpp'),
  include_directories: rig_inc, dependencies: [fmt_dep, json_dep])
rig_dep = declare_dependency(link_with: rig_lib, include_directories: rig_inc,
  dependencies: [fmt_dep, kvside_dep, threads_dep])
