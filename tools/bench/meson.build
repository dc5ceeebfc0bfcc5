# The tests of eviction run the same simulation as the curve.
simulation_deps = [store_dep, trace_dep]
simulation_dep = declare_dependency(dependencies: simulation_deps,
  link_with: static_library('simulation', files('baselines.cpp', 'simulated_cache.cpp', 'simulated_cluster.cpp'),
    dependencies: simulation_deps))

bench_sources = files(
  'bare_round_trip.cpp',
  'bare_stream.cpp',
  'chains.cpp',
  'curve.cpp',
  'disk.cpp',
  'growth.cpp',
  'handoff.cpp',
  'latency.cpp',
  'long_prompt.cpp',
  'main.cpp',
  'networks.cpp',
  'paged.cpp',
  'rounds.cpp',
  'throughput.cpp',
)

shared_module('lookup_floor', 'lookup_floor.cpp', name_prefix: '', dependencies: kvside_dep)
