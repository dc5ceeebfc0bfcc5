subdir('kvctl')
