kvsided_faulty = executable('kvsided-faulty', 'support/faults.cpp', dependencies: kvsided_dep)

harness_deps = [dependency('gtest'), json_dep, rig_dep, store_dep, trace_dep]
harness_dep = declare_dependency(dependencies: harness_deps, link_with: static_library('harness', 'support/harness.cpp',
  cpp_args: '-Wno-sign-compare', override_options: ['optimization=0'], dependencies: harness_deps))

soak = executable('kvside-soak', no_faults,
  files('soak/main.cpp', 'soak/mover.cpp', 'soak/soak.cpp', 'soak/tickets.cpp', 'soak/worker.cpp'),
  override_options: ['optimization=0'], dependencies: [cli11_dep, harness_dep])
subdir('fuzz')
executable('kvside-rdma-tests', no_faults, 'peers/rdma_test.cpp', build_by_default: false, cpp_args: '-Wno-sign-compare',
  override_options: ['optimization=0'], dependencies: [dependency('gtest_main'), harness_dep])

simulated_cuda_dep = declare_dependency()
if nvcc.found()
  simulated_cuda_dep = declare_dependency(link_with: static_library('simulated-cuda', 'support/simulated_cuda.cpp',
    include_directories: [public_inc, src_inc], dependencies: cuda_headers_dep))
endif

tests = executable('kvside-tests', no_faults,
  files(
    'cli/bench_test.cpp',
    'cli/doctor_test.cpp',
    'cli/install_test.cpp',
    'cli/kvctl_test.cpp',
    'cli/manual_test.cpp',
    'cli/replay_test.cpp',
    'client/api_test.cpp',
    'client/events_test.cpp',
    'client/large_request_test.cpp',
    'client/lost_message_test.cpp',
    'client/protocol_test.cpp',
    'client/scenario_test.cpp',
    'client/session_test.cpp',
    'client/verbs_test.cpp',
    'cluster/cluster_test.cpp',
    'cluster/directory_test.cpp',
    'cluster/spill_test.cpp',
    'device/copy_test.cpp',
    'device/cuda_test.cpp',
    'disk/disk_fault_test.cpp',
    'disk/disk_format_test.cpp',
    'disk/disk_test.cpp',
    'disk/drives_test.cpp',
    'fetch/long_prompt_test.cpp',
    'fetch/peer_lookup_test.cpp',
    'fetch/plan_test.cpp',
    'fuzz/fuzz_test.cpp',
    'handoff/queue_test.cpp',
    'handoff/route_test.cpp',
    'integrity/damage_test.cpp',
    'integrity/removal_test.cpp',
    'lifecycle/crash_test.cpp',
    'lifecycle/privacy_test.cpp',
    'lifecycle/restart_test.cpp',
    'lifecycle/shortage_test.cpp',
    'lifecycle/size_test.cpp',
    'lifecycle/start_test.cpp',
    'lifecycle/supervisor_test.cpp',
    'monitor/http_test.cpp',
    'monitor/log_test.cpp',
    'object_store/object_store_test.cpp',
    'object_store/secrets_test.cpp',
    'payload/engine_test.cpp',
    'payload/network_test.cpp',
    'peers/failover_test.cpp',
    'peers/key_test.cpp',
    'peers/peer_fault_test.cpp',
    'peers/peer_limit_test.cpp',
    'peers/peer_test.cpp',
    'peers/security_test.cpp',
    'soak/soak_test.cpp',
    'store/admission_test.cpp',
    'store/eviction_test.cpp',
    'store/placement_test.cpp',
    'store/retention_test.cpp',
    'store/sharing_test.cpp',
    'store/shm_test.cpp',
    'store/store_model_test.cpp',
    'store/store_test.cpp',
    'transfers/transfer_link_test.cpp',
    'transfers/transfer_model_test.cpp',
    'transfers/transfer_test.cpp',
  ),
  cpp_args: ['-DKVSIDE_SOURCE_DIR="@0@"'.format(meson.project_source_root()), '-Wno-sign-compare'],
  override_options: ['optimization=0', 'unity=on', 'unity_size=10'],
  dependencies: [dependency('gtest_main'), device_core_dep, harness_dep, sidecar_dep, simulated_cuda_dep,
    simulation_dep])
test('kvside', tests, depends: [fuzz_seeds, kvctl, kvside_bench, kvsided, kvsided_faulty, manuals, soak], timeout: 900)
