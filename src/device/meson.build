nvcc = find_program('nvcc', required: get_option('cuda'))
device_sources = files('api.cpp', 'copier.cpp', 'copy.cpp', 'lane.cpp', 'load.cpp', 'save.cpp', 'tensors.cpp')
cuda_headers_dep = declare_dependency()
cuda_dep = declare_dependency()

if nvcc.found()
  # nvcc knows where its toolkit is, also when a link or a wrapper leads to it. Debian's and Ubuntu's names none, since
  # it lies in the system's own directories.
  nvcc_steps = run_command(nvcc, '--dryrun', 'none.cu', check: true).stderr()
  cuda_libraries = []
  if nvcc_steps.contains('#$ TOP=')
    cuda_home = nvcc_steps.split('#$ TOP=')[1].split('\n')[0]
    cuda_headers_dep = declare_dependency(compile_args: ['-isystem', cuda_home / 'include'])
    cuda_libraries = [cuda_home / 'lib64', cuda_home / 'lib']
  endif
  device_sources += files('cuda.cpp', 'registration.cpp')
  kernel = custom_target(input: 'kernel.cu', output: 'kernel.o', depend_files: files('kernel.h', 'tiles.h'),
    command: [nvcc, '-std=c++17', '-O3', '-arch=all-major', '-Xcompiler', '-fPIC',
      '-I', meson.project_source_root() / 'src', '-c', '@INPUT@', '-o', '@OUTPUT@'])
  # With the static runtime, the library also loads where there is no CUDA.
  cuda_dep = declare_dependency(sources: kernel, dependencies: [
    cpp.find_library('cudart_static', dirs: cuda_libraries),
    cpp.find_library('rt'), dependency('dl')])
elif get_option('cuda').auto()
  warning('There is no nvcc on the PATH, so this build cannot copy to or from a GPU. tools/wheel needs no nvcc.')
endif

# All but the kernels and the CUDA runtime, for which the tests have a simulation.
device_args = '-DKVSIDE_CUDA=@0@'.format(nvcc.found().to_int())
device_deps = [fmt_dep, kvside_dep, threads_dep]
device_core = static_library('device', device_sources, cpp_args: device_args, include_directories: src_inc,
  dependencies: [cuda_headers_dep, device_deps], gnu_symbol_visibility: 'inlineshidden',
  override_options: ['unity=on', 'unity_size=64'])
device_core_dep = declare_dependency(link_with: device_core, compile_args: device_args, dependencies: device_deps)

device_lib = shared_library('kvside-device', link_whole: device_core, dependencies: [cuda_dep, device_deps],
  link_args: only_exports, link_depends: exports,
  soversion: 0, install: true, install_rpath: '$ORIGIN')
device_dep = declare_dependency(link_with: device_lib, dependencies: kvside_dep)
import('pkgconfig').generate(name: 'kvside-device', description: 'Copies between a kvside arena and paged KV tensors',
  requires: 'kvside', libraries: ['-L${libdir}', '-lkvside-device'])
