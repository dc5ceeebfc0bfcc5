project('kvside', 'c', 'cpp',
  version: '0.2.0',
  license: 'Apache-2.0',
  meson_version: '>=1.0',
  default_options: ['cpp_std=c++20', 'c_std=c99', 'buildtype=release', 'warning_level=2'])

add_project_arguments('-DKVSIDE_VERSION="@0@"'.format(meson.project_version()), language: 'cpp')
# Designated initialisers leave fields at their defaults on purpose.
add_project_arguments('-Wno-missing-field-initializers', language: 'cpp')

fs = import('fs')
cpp = meson.get_compiler('cpp')
# GCC 12 raises these two inside std::string and fmt, for code that is right.
add_project_arguments(cpp.get_supported_arguments('-Wno-restrict', '-Wno-stringop-overflow'), language: 'cpp')
cpp.has_header('msgpack.hpp', required: true)

boost_dep = dependency('boost')
boost_log_dep = dependency('boost', modules: ['log', 'thread'])
cli11_dep = dependency('CLI11')
cppzmq_dep = [dependency('cppzmq'), dependency('libzmq')]
curl_dep = dependency('libcurl', version: '>=7.85')
fmt_dep = dependency('fmt')
hiredis_dep = [dependency('hiredis'), dependency('liburiparser')]
inih_dep = dependency('inih')
isal_dep = dependency('libisal')
json_dep = dependency('nlohmann_json')
microhttpd_dep = dependency('libmicrohttpd')
numa_dep = dependency('numa')
openssl_dep = dependency('openssl', version: '>=3')
prometheus_dep = dependency('prometheus-cpp-core')
pugixml_dep = dependency('pugixml')
sodium_dep = dependency('libsodium')
systemd_dep = dependency('libsystemd')
threads_dep = dependency('threads')
toml_dep = dependency('tomlplusplus')
ucx_dep = dependency('ucx', version: '>=1.13')
xxhash_dep = dependency('libxxhash').partial_dependency(includes: true)
zlib_dep = dependency('zlib')

public_inc = include_directories('include')
install_headers('include/kvside.h', 'include/kvside_cluster.h', 'include/kvside_device.h', 'include/kvside_events.h',
  'include/kvside_handoff.h', 'include/kvside_sharing.h')

# Lets installed programs find libkvside under any prefix.
library_rpath = '$ORIGIN/..' / get_option('libdir')

subdir('src')
subdir('tools')

kvsided = executable('kvsided', no_faults, dependencies: kvsided_dep, install: true)
kvctl = executable('kvctl', kvctl_sources,
  dependencies: [boost_dep, json_dep, kvside_dep, manual_dep, sodium_dep, trace_dep],
  install: true, install_rpath: library_rpath)
kvside_bench = executable('kvside-bench', no_faults, bench_sources,
  dependencies: [cli11_dep, json_dep, openssl_dep, rig_dep, simulation_dep], install: true, install_rpath: library_rpath)

# Each program writes its own man page and completion scripts. A wheel has no place for them.
manuals = []
foreach program : get_option('wheel') or not meson.can_run_host_binaries() ? [] : [kvsided, kvctl]
  foreach kind, path : {
    'man': get_option('mandir') / 'man1/@0@.1',
    'bash': get_option('datadir') / 'bash-completion/completions/@0@.bash',
    'zsh': get_option('datadir') / 'zsh/vendor-completions/_@0@',
    'fish': get_option('datadir') / 'fish/vendor_completions.d/@0@.fish',
  }
    manuals += custom_target(output: fs.name(path.format(program.name())), command: [program, '--generate', kind],
      capture: true, install: true, install_dir: fs.parent(path))
  endforeach
endforeach

subdir('python')

if get_option('tests')
  subdir('tests')
endif
