subdir('kvctl')
subdir('rig')
subdir('bench')
