kvsided_faulty = executable('kvsided-faulty', 'faults.cpp', dependencies: kvsided_dep)

harness_deps = [dependency('gtest'), json_dep, rig_dep, store_dep, trace_dep]
harness_dep = declare_dependency(dependencies: harness_deps, link_with: static_library('harness', 'harness.cpp',
  cpp_args: '-Wno-sign-compare', override_options: ['optimization=0'], dependencies: harness_deps))

soak = executable('kvside-soak', no_faults,
  files('soak/main.cpp', 'soak/mover.cpp', 'soak/soak.cpp', 'soak/tickets.cpp', 'soak/worker.cpp'),
  override_options: ['optimization=0'], dependencies: [cli11_dep, harness_dep])
subdir('fuzz')
executable('kvside-rdma-tests', no_faults, 'rdma_test.cpp', build_by_default: false, cpp_args: '-Wno-sign-compare',
  override_options: ['optimization=0'], dependencies: [dependency('gtest_main'), harness_dep, ucx_dep])

simulated_cuda_dep = declare_dependency()
if nvcc.found()
  simulated_cuda_dep = declare_dependency(link_with: static_library('simulated-cuda', 'simulated_cuda.cpp',
    include_directories: [public_inc, src_inc], dependencies: cuda_headers_dep))
  executable('check-gpu-simulated', '../tools/gpu/check.cpp', override_options: ['optimization=1'],
    dependencies: [cuda_headers_dep, device_core_dep, simulated_cuda_dep, tools_dep])
endif

tests = executable('kvside-tests', no_faults,
  files(
    'api_test.cpp',
    'bench_test.cpp',
    'cluster_test.cpp',
    'crash_test.cpp',
    'damage_test.cpp',
    'device_test.cpp',
    'directory_test.cpp',
    'disk_fault_test.cpp',
    'disk_format_test.cpp',
    'disk_test.cpp',
    'doctor_test.cpp',
    'events_test.cpp',
    'eviction_test.cpp',
    'failover_test.cpp',
    'fuzz_test.cpp',
    'http_test.cpp',
    'install_test.cpp',
    'key_test.cpp',
    'kvctl_test.cpp',
    'log_test.cpp',
    'lost_message_test.cpp',
    'manual_test.cpp',
    'peer_fault_test.cpp',
    'peer_limit_test.cpp',
    'peer_test.cpp',
    'privacy_test.cpp',
    'protocol_test.cpp',
    'queue_test.cpp',
    'removal_test.cpp',
    'replay_test.cpp',
    'restart_test.cpp',
    'route_test.cpp',
    'scenario_test.cpp',
    'security_test.cpp',
    'session_test.cpp',
    'sharing_test.cpp',
    'shm_test.cpp',
    'shortage_test.cpp',
    'soak_test.cpp',
    'start_test.cpp',
    'store_model_test.cpp',
    'store_test.cpp',
    'supervisor_test.cpp',
    'transfer_link_test.cpp',
    'transfer_model_test.cpp',
    'transfer_test.cpp',
    'verbs_test.cpp',
  ),
  cpp_args: ['-DKVSIDE_SOURCE_DIR="@0@"'.format(meson.project_source_root()), '-Wno-sign-compare'],
  override_options: ['optimization=0', 'unity=on', 'unity_size=10'],
  dependencies: [dependency('gtest_main'), device_core_dep, harness_dep, sidecar_dep, simulated_cuda_dep,
    simulation_dep])
test('kvside', tests, depends: [fuzz_seeds, kvctl, kvside_bench, kvsided, kvsided_faulty, manuals, soak], timeout: 900)
