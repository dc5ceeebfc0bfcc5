rig_lib = static_library('rig', files('client.cpp', 'network.cpp', 'process.cpp', 'sidecar.cpp', 'transfer.cpp'),
  dependencies: [json_dep, tools_dep])
rig_dep = declare_dependency(link_with: rig_lib, dependencies: [kvside_dep, threads_dep, tools_dep])
