# Reading, generating and filling traces needs no sidecar, so the benchmarks and the tests share it.
trace_lib = static_library('trace', files('replay/blocks.cpp', 'replay/trace_file.cpp', 'replay/workloads.cpp'),
  dependencies: [json_dep, tools_dep, xxhash_dep, zlib_dep])
trace_dep = declare_dependency(link_with: trace_lib, dependencies: tools_dep)

kvctl_sources = files(
  'commands/cluster.cpp',
  'commands/events.cpp',
  'commands/keygen.cpp',
  'commands/objects.cpp',
  'commands/programs.cpp',
  'commands/put.cpp',
  'commands/queues.cpp',
  'commands/reports.cpp',
  'commands/sharing.cpp',
  'commands/top.cpp',
  'commands/transfers.cpp',
  'commands/verify.cpp',
  'connection.cpp',
  'doctor/doctor.cpp',
  'doctor/host.cpp',
  'keys.cpp',
  'main.cpp',
  'output.cpp',
  'progress.cpp',
  'replay/replay.cpp',
)
