# Modules, and the directories of subpackages.
package_files = [
  '__init__.py',
  '_arguments.py',
  '_digests.py',
  '_events.py',
  '_hints.py',
  '_native.pyi',
  '_shelves.py',
  '_tensors.py',
  '_vllm_plugin.py',
  'client.py',
  'cluster.py',
  'device.py',
  'errors.py',
  'handoff.py',
  'holds.py',
  'identity.py',
  'lmcache.py',
  'programs.py',
  'py.typed',
  'sglang',
  'sidecar.py',
  'subscription.py',
  'transfers.py',
  'transformers',
  'vllm',
]

package_dir = python.get_install_dir() / 'kvside'
in_wheel = {'install': get_option('wheel'), 'install_dir': package_dir}

package_parts = [shared_module('_native', native_sources, name_prefix: '', name_suffix: 'abi3.so',
  cpp_args: '-DPy_LIMITED_API=0x030B0000', gnu_symbol_visibility: 'inlineshidden',
  dependencies: [device_dep, python_dep], kwargs: in_wheel)]

# Links complete the package in the build tree, so that PYTHONPATH=build/python imports it.
foreach name : package_files
  package_parts += custom_target('python-' + name, output: name, build_by_default: true,
    command: ['ln', '-sfn', meson.current_source_dir() / name, '@OUTPUT@'])
  if get_option('wheel') and import('fs').is_dir(name)
    install_subdir(name, install_dir: package_dir, exclude_directories: '__pycache__')
  elif get_option('wheel')
    install_data(name, install_dir: package_dir)
  endif
endforeach
foreach each : [kvsided, kvctl] + (get_option('wheel') ? [kvside_bench] : [])
  package_parts += custom_target('python-' + each.name(), input: each, output: each.name(), build_by_default: true,
    command: ['ln', '-sfnr', '@INPUT@', '@OUTPUT@'], kwargs: in_wheel)
endforeach
alias_target('python-package', package_parts)
