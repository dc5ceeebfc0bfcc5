subdir('kvctl')
subdir('rig')
