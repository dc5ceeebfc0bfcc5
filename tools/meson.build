# Not -I, under which the script tools/compare would hide the standard header <compare>.
tools_dep = declare_dependency(compile_args: '-iquote' + meson.current_source_dir(),
  include_directories: [public_inc, src_inc], dependencies: fmt_dep)

subdir('kvctl')
subdir('rig')
subdir('bench')
