kvsided_faulty = executable('kvsided-faulty', 'faults.cpp', dependencies: sidecar_dep)

tests = executable('kvside-tests', no_faults,
  files(
    'harness.cpp',
    'peer_test.cpp',
  ),
  cpp_args: ['-DKVSIDE_SOURCE_DIR="@0@"'.format(meson.project_source_root()), '-Wno-sign-compare'],
  override_options: ['optimization=0'],
  dependencies: [dependency('gtest_main'), json_dep, rig_dep, store_dep, trace_dep])
test('kvside', tests, depends: [kvctl, kvsided, kvsided_faulty], timeout: 900)
