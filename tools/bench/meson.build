bench_sources = files(
  'bare_round_trip.cpp',
  'baselines.cpp',
  'chains.cpp',
  'curve.cpp',
  'growth.cpp',
  'latency.cpp',
  'main.cpp',
  'raw_ucx.cpp',
  'rounds.cpp',
  'simulated_cache.cpp',
  'throughput.cpp',
)
