"""The mathematics of one step, which gives one process's result on any number of workers."""
