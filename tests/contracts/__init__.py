"""What every kind of source, communicator, runtime and transport must do.

A test module runs a suite on its own kinds, by deriving from it and providing its fixtures.
"""
